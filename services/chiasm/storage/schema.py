"""The tables. A change needs a migration in migrations/versions/. Times are Unix seconds."""

from sqlalchemy import JSON, BigInteger, Column, Index, Integer, MetaData, Table, Text

metadata = MetaData()

# One row. Objects lie below its id, so that a sweep never touches another database's.
store = Table("store", metadata, Column("id", Text, primary_key=True))

# Whoever changes a tenant's blobs first locks its row.
tenants = Table(
    "tenants",
    metadata,
    Column("name", Text, primary_key=True),
    Column("used_bytes", BigInteger, nullable=False),
)

# Each content once for each tenant.
blobs = Table(
    "blobs",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("hash", Text, primary_key=True),
    Column("key", Text, nullable=False, unique=True),
    Column("num_bytes", BigInteger, nullable=False),
)

files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("hash", Text, nullable=False),
    Column("filename", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("media_type", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
    Column("response_id", Text),
    Index("files_by_response", "response_id"),
    Index("files_by_tenant", "tenant", "id"),
    Index("files_by_hash", "tenant", "hash"),
    Index("files_by_expiry", "expires_at"),
)

# A gateway holds a batch's lease while it validates or finalises it.
batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("endpoint", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("input_file_id", Text, nullable=False),
    Column("output_expires_after", BigInteger, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
    Column("num_lines", Integer, nullable=False),
    Column("num_completed", Integer, nullable=False),
    Column("num_failed", Integer, nullable=False),
    # What is only shown: the client's metadata, each status's time, errors and output files.
    Column("details", JSON, nullable=False),
    Column("lease", Text),
    Column("leased_until", BigInteger, nullable=False),
    Index("batches_by_tenant", "tenant", "id"),
    Index("batches_by_status", "status"),
)

# A few of a batch's lines, which one gateway leases and answers. The object of a chunk that is not
# done holds its lines. Afterwards it holds the successes, and from `errors_start` the failures.
chunks = Table(
    "chunks",
    metadata,
    Column("batch_id", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("key", Text, nullable=False, unique=True),
    Column("num_bytes", BigInteger, nullable=False),
    Column("errors_start", BigInteger),
    Column("lease", Text),
    Column("leased_until", BigInteger, nullable=False),
)

# One turn of a conversation: its new input items, its output items, and the reply's other fields,
# each as JSON. Its media is in `files`. `chain_bytes` is its size with all the turns before it.
responses = Table(
    "responses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("parent_id", Text),
    Column("expires_at", BigInteger, nullable=False),
    Column("routing_key", Text, nullable=False),
    Column("input", Text, nullable=False),
    Column("output", Text, nullable=False),
    Column("fields", Text, nullable=False),
    Column("chain_bytes", BigInteger, nullable=False),
    Index("responses_by_parent", "parent_id"),
    Index("responses_by_expiry", "expires_at"),
)
