"""Streams a message with the official Anthropic client: python examples/anthropic_messages.py [URL]"""

import os
import sys

from anthropic import Anthropic

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = Anthropic(base_url=url, api_key=os.environ.get("BATON_API_KEY", "none"))
model = client.models.list().data[0].id

messages = [{"role": "user", "content": "What is the capital of France?"}]
with client.messages.stream(model=model, messages=messages, max_tokens=32, extra_body={"temperature": 0}) as stream:
    for text in stream.text_stream:
        print(text, end="", flush=True)
print()
