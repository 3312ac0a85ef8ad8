"""The run file: writing it, reading it, and runtimes that last in one."""
