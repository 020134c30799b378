"""Test each device with built-in models, and let trtexec time the same engines."""
