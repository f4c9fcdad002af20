"""The supervisor: keeps the record of who owns what. It loads no runtime and never blocks on a worker."""
