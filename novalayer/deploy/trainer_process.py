"""The warm process of a site. It answers messages with the installed ClientApp.

Usage: python -m novalayer.deploy.trainer_process DESCRIPTOR
"""

import json
import logging
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.app import build_app
from client_app.process import PROCESS, prepare_worker
from novalayer.adapter.envelope import read_message, write_message
from strategies.protocol.messages import Failure
from task.common import log

_FOREIGN = "it answers only novalayer's messages, and runs no app that it is sent"


def serve(pipe: Connection) -> None:
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    prepare_worker(gpu=None)
    app = build_app(is_simulated=lambda: False)
    with suppress(EOFError, ConnectionError):  # The site has ended.
        while True:
            _answer(pipe, app)
            PROCESS.collect_garbage()


def _answer(pipe: Connection, app: ClientApp) -> None:
    node_config = json.loads(pipe.recv_bytes())
    message = read_message(pipe)
    run, node = message.metadata.run_id, message.metadata.dst_node_id
    try:
        reply = app(message, Context(run, node, node_config, RecordDict(), {}))
    except ValueError:  # Flower finds no handler. The handlers themselves never raise.
        log.warning("Refused the server's %s message: %s", message.metadata.message_type, _FOREIGN)
        reply = Message(Error(int(Failure.REFUSED), _FOREIGN), reply_to=message)
    write_message(pipe, reply)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
