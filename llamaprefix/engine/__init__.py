"""The only callers of the C API. Whatever could abort the process is checked here first."""
