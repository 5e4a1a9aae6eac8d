"""Identity, discovery, connections and records: everything that touches a socket."""
