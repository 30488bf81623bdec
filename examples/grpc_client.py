"""Streams a chat over gRPC, resuming if the router dies: python examples/grpc_client.py HOST:PORT"""

import os
import sys
import uuid

from baton.client import Client

messages = [{"role": "user", "content": "What is the capital of France?"}]
with Client(sys.argv[1], api_key=os.environ.get("BATON_API_KEY")) as client:
    for message in client.stream(messages, max_tokens=32, temperature=0, idempotency_key=str(uuid.uuid4())):
        for choice in message.choices:
            print(choice.text, end="", flush=True)
print()
