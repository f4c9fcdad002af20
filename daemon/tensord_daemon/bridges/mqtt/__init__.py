"""The cameras' events, counts and snapshots on an MQTT broker, with Home Assistant's discovery.

`service` listens to the daemon, `published_board` turns what it hears into messages, these wait in the
`outbox`, and `link` takes them to the broker, in a `session`. So neither side ever waits for the other.
"""
