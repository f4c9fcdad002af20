"""`tensord bridge mqtt`."""

import argparse
from pathlib import Path

from tensord import ConfigError
from tensord_daemon.cli.common import add_runtime_dir, positive
from tensord_daemon.supervisor.systemd import ServiceManager


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runtime_dir(parser)
    add = parser.add_argument
    add("--broker", required=True, metavar="HOST:PORT", help="the port is by default 1883, or 8883 with TLS")
    add("--username", metavar="NAME", help="log in as this user")
    add("--password-file", type=Path, metavar="FILE", help="with the password as its one line")
    add("--tls", action="store_true", help="implied by the port 8883, and by the next two options")
    add("--ca-file", type=Path, metavar="FILE", help="trust only these authorities, and not the system's")
    add("--cert-file", type=Path, metavar="FILE", help="a certificate to show to the broker")
    add("--key-file", type=Path, metavar="FILE", help="its key, if that is in another file")
    add("--name", help="of this board on the broker (default: the host name and a digest of the machine id)")
    add("--topic-prefix", default="tensord", metavar="TOPIC", help="default: %(default)s")
    discovery = parser.add_mutually_exclusive_group().add_argument
    discovery("--discovery-prefix", default="homeassistant", metavar="TOPIC", help="default: %(default)s")
    discovery("--no-discovery", action="store_true", help="tell Home Assistant nothing")
    add("--no-snapshots", action="store_true", help="publish no pictures, and have the cameras encode none")
    add(
        "--max-events",
        type=positive(int),
        default=10_000,
        metavar="N",
        help="how many wait for an absent broker (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    from tensord_daemon.bridges.mqtt import broker, topics
    from tensord_daemon.bridges.mqtt.camera import PublishingOptions

    files = arguments.ca_file, arguments.cert_file, arguments.key_file
    address = broker.BrokerAddress.parse(arguments.broker, tls=arguments.tls or any(files))
    login = broker.BrokerLogin(arguments.username, arguments.password_file)
    tls = broker.tls_context(*files) if address.tls else None
    board = topics.BoardTopics(
        topics.checked_prefix("--topic-prefix", arguments.topic_prefix),
        topics.board_name(arguments.name),
    )
    discovery_prefix = topics.checked_prefix("--discovery-prefix", arguments.discovery_prefix)
    options = PublishingOptions(
        snapshots=not arguments.no_snapshots,
        discovery_prefix=None if arguments.no_discovery else discovery_prefix,
    )
    try:
        from tensord_daemon.bridges.mqtt.service import MqttBridge
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("paho"):
            raise
        raise ConfigError(
            "the MQTT bridge needs paho-mqtt 2.1 or later: pip install 'tensord[mqtt]'"
        ) from None

    bridge = MqttBridge(
        broker.Broker(address, login, tls),
        board,
        options,
        max_events=arguments.max_events,
        runtime_dir=arguments.runtime_dir,
    )
    bridge.run(lambda: ServiceManager().notify("READY=1"))
