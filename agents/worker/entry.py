"""The worker's script. It is copied to the top of the bundle, which puts that on the path."""

from agents.worker.main import main

if __name__ == "__main__":
    main()
