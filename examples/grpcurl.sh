#!/bin/sh
# Completes a chat with grpcurl, which finds the API by reflection: examples/grpcurl.sh HOST:PORT
exec grpcurl -plaintext -H "authorization: Bearer ${BATON_API_KEY:-none}" -d '{
  "prompt": {"chat": {"messages": [{"role": "user", "content": "What is the capital of France?"}]}},
  "sampling": {"max_tokens": 32, "temperature": 0}
}' "${1:?give the gRPC address that baton up printed}" baton.v1.InferenceService/Complete
