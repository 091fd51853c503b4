"""Stored responses."""

from alembic import op
from sqlalchemy import BigInteger, Column, Index, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("files", Column("response_id", Text))
    op.create_index("files_by_response", "files", ["response_id"])
    op.create_table(
        "responses",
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
