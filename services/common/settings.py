"""Every setting, with its flag's help. `cli.flags` turns each field into a flag and a BATON_* variable."""

from dataclasses import dataclass, field
from typing import Any, Literal

from baton.common.errors import StartError

Role = Literal["context", "generation"]
ROLES: tuple[Role, Role] = ("context", "generation")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_KV_DISK_SIZE = 20 << 30


def setting(default: Any, help: str, **hints: Any) -> Any:
    """`hints` are `size` for a number of bytes, `choices`, `minimum` and `maximum`."""
    return field(default=default, metadata={"help": help, **hints})


def port_setting(default: int | None, help: str) -> Any:
    return setting(default, help, minimum=0, maximum=65535)


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    model: str = setting(DEFAULT_MODEL, "Hugging Face name or local folder of the model")
    host: str = setting("127.0.0.1", "address to listen on; :: is every IPv4 and IPv6 address")
    advertise_host: str | None = setting(None, "address at which other services reach this one (default: --host)")
    id: str | None = setting(None, "name in the cluster (default: role, host name and port)")
    redis: str | None = setting(None, "redis://, rediss:// or redis+sentinel://HOST:PORT,.../SERVICE URL")
    cluster: str = setting("baton", "prefix of the Redis keys; clusters that share a Redis need different ones")
    rollout: str | None = setting(
        None, "name of this version of the model's flags; give a new one in a rolling update that changes them"
    )
    lineage: str | None = setting(
        None, "name that marks models as versions of one another, although their --model and served names differ"
    )
    worker_token: str | None = setting(None, "shared secret that workers require on every call")
    cluster_tls: str | None = setting(None, "folder with tls.crt, tls.key and ca.crt, for mutual TLS to workers")
    hang_seconds: float = setting(
        5.0, "how long a worker or engine may be silent before it counts as hung", minimum=1.0
    )
    drain_seconds: float = setting(25.0, "how long running requests may go on after SIGTERM")
    log_format: str = setting("text", "format of log lines", choices=("text", "json"))
    log_level: str = setting(
        "info", "how much to log; debug includes vLLM's own lines", choices=("debug", "info", "warning")
    )
    otlp_traces_endpoint: str | None = setting(None, "OTLP gRPC collector to send traces to")
    split_prefill: str = setting(
        "auto", "whether the CPU workers of one `baton up` lend idle cores to each other", choices=("auto", "off")
    )
    vllm_args: tuple[str, ...] = ()


@dataclass(frozen=True)
class DataParallelRank:
    group: str
    rank: int
    size: int
    local_rank: int  # among those on this node
    local_size: int
    address: str  # where rank 0 waits for the others
    port: int


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(ServiceSettings):
    port: int = port_setting(9000, "gRPC port")
    http_port: int = port_setting(9001, "port of /health, /live and /metrics")
    kv_port: int = port_setting(9002, "port on which other workers fetch NIXL's connection details")
    kv_cache_size: int | None = setting(
        None,
        "size of the KV cache, such as 4GB. On CPUs, 0 makes it grow as it fills, up to --kv-cache-cap "
        "(default: 0 on CPUs; on GPUs it follows --gpu-memory-utilization)",
        size=True,
    )
    kv_cache_cap: int = setting(4 << 30, "largest size of a cache that grows as it fills", size=True, minimum=1)
    kv_ram: int | None = setting(
        None,
        "size of each worker's cache tier in RAM (default: none; with --kv-disk, twice --max-model-len tokens)",
        size=True,
    )
    kv_disk: str | None = setting(None, "folder for a cache tier on disk, which workers may share")
    kv_disk_size: int | None = setting(
        None, "largest size of the --kv-disk folder (default: 20.0 GB)", size=True, minimum=1
    )
    cpus: str | None = setting(None, "cores to run on, such as 0-3,8 (default: all)")
    core_table: str | None = setting(None, "file that CPU workers on one machine share, to lend each other idle cores")
    load_locks: tuple[str, ...] = setting((), "files to lock while loading; give workers that share a GPU the same one")
    calibration_dir: str | None = setting(
        None, "folder that keeps the times of an engine's trial steps, for its next start"
    )
    room_socket: str | None = setting(None, "abstract Unix socket on which `baton up` says when this worker may load")
    gap_target: float | None = setting(
        None,
        "target for the longest gap between tokens, in seconds "
        "(default: 1.75 times the target for the mean gap, which is 8 times an idle worker's gap and at least 0.1)",
        minimum=0.001,
    )
    lease_seconds: float = setting(10.0, "how long to keep KV for a worker that has stopped asking for it", minimum=1.0)
    sleep_idle_seconds: float | None = setting(
        None, "free the model's and the cache's memory after being idle this long"
    )
    status_seconds: float = setting(10.0, "how often a busy worker logs its status", minimum=0.1)
    data_parallel: DataParallelRank | None = None  # `common.ranks` derives it from vLLM's flags

    def __post_init__(self) -> None:
        if self.kv_disk_size and not self.kv_disk:
            raise StartError("--kv-disk-size needs --kv-disk")

    @property
    def has_tiers(self) -> bool:
        return bool(self.kv_ram or self.kv_disk)


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body_size: int = setting(32 << 20, "largest request body", size=True, minimum=1)
    max_json_depth: int = setting(64, "deepest nesting of a request's JSON", minimum=1)
    max_json_values: int = setting(1_000_000, "most values in a request's JSON", minimum=1)
    max_prompts: int = setting(256, "most prompts in one request", minimum=1)
    max_inputs: int = setting(2048, "most texts to embed, score or classify in one request", minimum=1)
    max_n: int = setting(128, "most choices for one prompt", minimum=1)
    max_stop_strings: int = setting(64, "most stop strings", minimum=1)
    max_stop_length: int = setting(1024, "most characters in a stop string", minimum=1)
    max_schema_size: int = setting(256 << 10, "largest grammar, schema or list of tools", size=True, minimum=1)
    max_images: int = setting(16, "most images in one request")
    max_image_pixels: int = setting(25_000_000, "most pixels in one image", minimum=1)
    max_message_values: int = setting(60_000, "most values in a request's JSON, not counting token ids", minimum=1)
    max_text_size: int = setting(8 << 20, "largest request body, not counting images", size=True, minimum=1)
    max_text_tokens: int = setting(
        300_000, "most tokens in one text; --max-model-len applies instead if it is larger", minimum=1
    )
    max_sequences: int = setting(4096, "most sequences in one request, which is its prompts times n", minimum=1)
    max_params_size: int = setting(
        4 << 20,
        "largest size of a body without its prompts, multiplied by the number of prompts and by n",
        size=True,
        minimum=1,
    )
    max_request_tokens: int = setting(
        2 << 20, "most tokens in all of a request's prompts times n, and in a reply that is not streamed", minimum=1
    )
    max_logprob_values: int = setting(100_000, "most logprobs in one reply or event", minimum=1)
    max_pooled_values: int = setting(4 << 20, "most numbers in one reply's embeddings or scores", minimum=1)


@dataclass(frozen=True)
class AwaitedModel:
    """A model whose workers an autoscaler starts once requests wait for it."""

    model: str
    rollout: str
    flags: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class RouterSettings(ServiceSettings, Limits):
    port: int = port_setting(8000, "HTTP port")
    grpc_port: int = port_setting(8001, "gRPC port")
    processes: int = setting(1, "router processes that share the ports", minimum=1)
    metrics_port: int | None = port_setting(
        None, "the first of consecutive ports for /metrics, one for each of --processes"
    )
    workers: tuple[str, ...] = setting((), "HOST:PORT of workers to use besides those in Redis")
    workers_file: str | None = setting(None, "file with a worker's HOST:PORT on each line; reread as it changes")
    traffic_file: str | None = setting(None, "file in which `baton up` gives each version's share of the requests")
    model_args: str | None = setting(
        None, "the flags of --model that its workers have too, quoted as for a shell; another version brings its own"
    )
    worker_flags: str = setting(
        "safe",
        "`any` also accepts a further model whose workers have flags that make the router run code or read files, "
        "such as --trust-remote-code",
        choices=("safe", "any"),
    )
    min_workers: int = setting(1, "workers that must be ready before the router first takes requests", minimum=1)
    api_key: tuple[str, ...] = setting((), "keys that clients may use; each is a separate caller")
    keys: str | None = setting(None, "YAML file of named keys with weights, limits and models; reread as it changes")
    admin_key: str | None = setting(
        None, "key for the admin routes (default: none, and they are open only while no other key is set)"
    )
    ssl_certfile: str | None = setting(None, "PEM certificate chain, for TLS on HTTP and gRPC")
    ssl_keyfile: str | None = setting(None, "PEM private key of the certificate")
    ssl_ca_certs: str | None = setting(None, "PEM certificates of the authorities that sign clients' certificates")
    ssl_cert_reqs: int = setting(0, "whether clients need a certificate: 0 no, 1 optional, 2 required", maximum=2)
    ssl_ciphers: str | None = setting(None, "OpenSSL cipher list for HTTP over TLS 1.2")
    uds: str | None = setting(None, "Unix socket for HTTP, in place of the port")
    root_path: str | None = setting(None, "path prefix under which a proxy serves the router")
    probe_socket: str | None = setting(None, "abstract Unix socket on which `baton up` checks the router's health")
    disaggregate: str = setting(
        "auto",
        "`always` prefills on a context worker and decodes on a generation worker; "
        "`auto` does so only when that is predicted to be better",
        choices=("auto", "always"),
    )
    first_token_target: float | None = setting(
        None,
        "target for the time to the first token, in seconds "
        "(default: 5 times what the prompt takes on an idle worker, and at least 16 of its gaps and 0.2)",
        minimum=0.001,
    )
    max_queued: int = setting(1024, "most requests that wait for room; more get 429")
    queue_seconds: float = setting(300.0, "longest wait for room, or for a sleeping worker to wake")
    no_worker_seconds: float = setting(60.0, "longest wait while there is no worker at all")
    max_retries: int = setting(8, "most failures in a row of a request that makes no progress")
    max_crashes: int = setting(2, "how many workers one request may crash before it is refused for a time", minimum=1)
    sse_keep_alive_interval: float = setting(
        0.0, "send a comment before a stream has been silent for this many seconds; 0 is off"
    )
    resume_grace_seconds: float = setting(30.0, "how long a resumable request runs on after its client has gone")
    retention_seconds: int = setting(3600, "lifetime of records, token logs and stored responses", minimum=1)
    max_stored_size: int | None = setting(
        None,
        "most that one caller may store in Redis; beyond it, that caller's oldest data is deleted "
        "(default: an equal share of Redis's maxmemory)",
        size=True,
        minimum=1,
    )
    file_store: str | None = setting(
        None,
        "folder, or bucket such as s3://BUCKET/PREFIX, for files and batches; all routers need the same one "
        "(default: with `baton up`, a folder in --data-dir; otherwise none, and no batches)",
    )
    max_files_size: int | None = setting(
        None,
        "most that one caller may keep in --file-store (default: --max-stored-size if given, or else 20.0 GB)",
        size=True,
        minimum=1,
    )
    file_retention_seconds: int = setting(30 * 86400, "lifetime of files, and of batches that have ended", minimum=1)
    await_model: tuple[AwaitedModel, ...] = ()
    is_model_implied: bool = False  # nobody gave --model, so the router uses its workers' model

    def __post_init__(self) -> None:
        if bool(self.ssl_certfile) != bool(self.ssl_keyfile):
            raise StartError("TLS needs both --ssl-certfile and --ssl-keyfile")
        if (self.ssl_ca_certs or self.ssl_ciphers) and not self.ssl_certfile:
            raise StartError("--ssl-ca-certs and --ssl-ciphers need --ssl-certfile and --ssl-keyfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise StartError("--ssl-cert-reqs needs --ssl-ca-certs")
        if self.uds and self.processes > 1:
            raise StartError("--uds is for one process: several cannot share a Unix socket")

    @property
    def needs_keys(self) -> bool:
        """An `--admin-key` alone leaves inference open."""
        return bool(self.api_key or self.keys)
