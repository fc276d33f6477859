"""A Grid that calls a real ClientApp in this process, and can lose or damage what passes."""

import random
import threading
import uuid

from flwr.app import Context, Error, Message, RecordDict
from flwr.serverapp import Grid

# Flower's runtime sets this before any Message can be made, and offers no public way to do so.
from flwr.supercore.task_identity import TaskIdentity

TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def lost(request):
    """Return what the SuperLink answers when a message or its reply has expired."""
    return Message(Error(4, "expired"), reply_to=request)


def round_of(request):
    return int(request.metadata.group_id or 0)


class LocalGrid(Grid):
    """`network(client, request, deliver)` returns the reply, or `None` for silence."""

    def __init__(self, app, nodes, network=None, seed=0):
        self.app, self.network = app, network or (lambda client, request, deliver: deliver())
        self.nodes, self.sent = {}, []
        self._replies, self._random, self._lock = {}, random.Random(seed), threading.Lock()
        if isinstance(nodes, int):
            nodes = [{"partition-id": i, "num-partitions": nodes} for i in range(nodes)]
        for config in nodes:
            self.connect(config)

    def connect(self, config):
        node = self._random.randrange(2, 2**62)
        self.nodes[node] = config
        return node

    def get_node_ids(self):
        return self._random.sample(list(self.nodes), len(self.nodes))

    def push_messages(self, messages):
        messages = list(messages)
        for request in self._random.sample(messages, len(messages)):
            vars(request.metadata)["_message_id"] = uuid.uuid4().hex
            self._carry(request)
        return [request.metadata.message_id for request in messages]

    def pull_messages(self, message_ids):
        with self._lock:
            ready = [self._replies.pop(key) for key in message_ids if key in self._replies]
        return sorted(ready, key=lambda reply: reply.metadata.reply_to_message_id)

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    def post(self, reply):
        with self._lock:
            self._replies[reply.metadata.reply_to_message_id] = reply

    def _carry(self, request):
        node = request.metadata.dst_node_id
        config = self.nodes[node]
        client = str(config.get("name", config.get("partition-id")))
        self.sent.append((client, request.metadata.message_type, round_of(request)))
        context = Context(1, node, config, RecordDict(), {})
        reply = self.network(client, request, lambda: self.app(request, context))
        if reply is not None:
            self.post(reply)

    def set_run(self, run):
        raise NotImplementedError

    @property
    def run(self):
        raise NotImplementedError

    def create_message(self, *args, **kwargs):
        raise NotImplementedError
