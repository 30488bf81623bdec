# Copies the Redis that redis-cli's options name into this folder, unless it holds data already.
if [ -e appendonlydir ] || [ -e appendonly.aof ]; then exit; fi
if [ "$(timeout 10 redis-cli "$@" ping)" != PONG ]; then export REDISCLI_AUTH="$REDIS_PASSWORD"; fi
timeout 300 redis-cli "$@" --rdb copy.rdb
# With appendonly, Redis ignores dump.rdb, but starts from a snapshot of this name.
mv copy.rdb appendonly.aof
