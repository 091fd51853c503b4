"""Files and batches."""

import secrets

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Index, Integer, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    store = op.create_table("store", Column("id", Text, primary_key=True))
    op.create_table(
        "tenants",
        Column("name", Text, primary_key=True),
        Column("used_bytes", BigInteger, nullable=False),
    )
    op.create_table(
        "blobs",
        Column("tenant", Text, primary_key=True),
        Column("hash", Text, primary_key=True),
        Column("key", Text, nullable=False, unique=True),
        Column("num_bytes", BigInteger, nullable=False),
    )
    op.create_table(
        "files",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("hash", Text, nullable=False),
        Column("filename", Text, nullable=False),
        Column("purpose", Text, nullable=False),
        Column("media_type", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger),
        Index("files_by_tenant", "tenant", "id"),
        Index("files_by_hash", "tenant", "hash"),
        Index("files_by_expiry", "expires_at"),
    )
    op.create_table(
        "batches",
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
        Column("details", JSON, nullable=False),
        Column("lease", Text),
        Column("leased_until", BigInteger, nullable=False),
        Index("batches_by_tenant", "tenant", "id"),
        Index("batches_by_status", "status"),
    )
    op.create_table(
        "chunks",
        Column("batch_id", Text, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("key", Text, nullable=False, unique=True),
        Column("num_bytes", BigInteger, nullable=False),
        Column("errors_start", BigInteger),
        Column("lease", Text),
        Column("leased_until", BigInteger, nullable=False),
    )
    op.bulk_insert(store, [{"id": secrets.token_hex(8)}])
