"""Control policies: small networks that turn observations into actions, one step at a time."""
