"""The sockets on which a pool of threads serves requests: a worker's runs, and Frigate's frames."""
