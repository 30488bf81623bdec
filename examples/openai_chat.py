"""Streams a chat with the official OpenAI client: python examples/openai_chat.py [URL]"""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("BATON_API_KEY", "none"))
model = client.models.list().data[0].id

messages = [{"role": "user", "content": "What is the capital of France?"}]
for chunk in client.chat.completions.create(model=model, messages=messages, max_tokens=32, temperature=0, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
