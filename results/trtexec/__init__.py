"""What trtexec prints and exports, as rows; and rows as trtexec commands."""
