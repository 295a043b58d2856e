"""What is held where, and what to do about it. numpy only: no engine, no I/O, no clock."""
