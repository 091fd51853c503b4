"""gRPC channel options. The server must permit the keepalive pings that the client sends."""

from chiasm.runtime.settings import MIB

# The version of the contracts in protos/. Raise it when two releases could no longer work together.
PROTOCOL = 2

# Media and tensors travel in chunks, so only a prompt's token ids and grammar come near this.
MAX_MESSAGE_BYTES = 16 * MIB

# gRPC answers pings outside Python, so a busy peer passes and a frozen or unplugged one fails
# its calls within seven seconds.
_BOTH_ENDS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 2_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]

SERVER_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.max_ping_strikes", 0),
    # With SO_REUSEPORT, a second server on the same port would silently take half the connections.
    ("grpc.so_reuseport", 0),
]

CLIENT_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Callers retry on another peer themselves; gRPC's retries would buffer every upload.
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
]
