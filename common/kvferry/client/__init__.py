"""The Python client. Users import its classes from `kvferry`."""
