"""One HTML file that tells what a store holds."""
