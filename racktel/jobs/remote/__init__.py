"""Reading jobs in the same way from a database and, over the network, from the cluster tier."""
