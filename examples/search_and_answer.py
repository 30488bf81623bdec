"""Embeds, reranks and answers through one endpoint. Start it with:

baton up --add-model intfloat/e5-small-v2 --add-model cross-encoder/ms-marco-MiniLM-L6-v2
"""

import os

import numpy as np
from openai import OpenAI

EMBEDDER, RERANKER = "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "When does the library close on Saturdays?"
NOTES = [
    "The library opens at nine on weekdays.",
    "On Saturdays the library closes at four.",
    "The swimming pool is closed on Saturdays.",
    "Bicycles can be parked behind the station.",
    "Late books cost ten cents a day.",
]

url = os.environ.get("BATON_URL", "http://127.0.0.1:8000")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("BATON_API_KEY", "none"))

texts = [f"query: {QUESTION}", *(f"passage: {note}" for note in NOTES)]
question, *notes = (each.embedding for each in client.embeddings.create(model=EMBEDDER, input=texts).data)
nearest = [NOTES[index] for index in np.argsort(np.dot(notes, question))[-3:]]

ranked = client.post("/rerank", cast_to=object, body={"model": RERANKER, "query": QUESTION, "documents": nearest})
best = ranked["results"][0]["document"]["text"]
print("Source:", best)

messages = [{"role": "user", "content": f"{best}\n\n{QUESTION}"}]
reply = client.chat.completions.create(
    model=client.models.list().data[0].id, messages=messages, temperature=0, max_tokens=32
)
print("Answer:", reply.choices[0].message.content)
