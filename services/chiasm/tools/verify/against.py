"""A deployment against another server of the same model, such as the vLLM that it replaces."""

from chiasm.tools.verify import drawings
from chiasm.tools.verify.client import Server, distance, user
from chiasm.tools.verify.deployment import QUESTION, tolerance_of
from chiasm.tools.verify.report import Report

# Servers that resize with torchvision, and not with Pillow, get pixels a level or two apart.
RESIZING_TOLERANCE = 0.1


def check_against(report: Report, ours: Server, other: Server, tolerance: float | None) -> None:
    """Compares two servers' answers. The requests hold only fields of OpenAI's own API."""
    wide, tall = drawings.shapes((640, 160), 1), drawings.shapes((200, 700), 2)
    questions = {
        "text": [user("Name three rivers of Europe.")],
        "an image": [user(wide, QUESTION)],
        "two turns": [
            user(wide, QUESTION),
            {"role": "assistant", "content": [{"type": "text", "text": "Many shapes."}]},
            user(tall, "And in this one?"),
        ],
    }
    if "image" not in ours.takes:
        questions = {"text": questions["text"]}
    limit = tolerance or max(tolerance_of(ours), tolerance_of(other), RESIZING_TOLERANCE)
    for kind, messages in questions.items():
        with report.attempt(f"against: {kind}"):
            own, theirs = ours.ask(messages), other.ask(messages)
            lengths = own.num_prompt_tokens, theirs.num_prompt_tokens
            detail = "{} prompt tokens here, and {} there".format(*lengths)
            report.expect(f"against: {kind}, length", lengths[0] == lengths[1], detail)
            apart, num_equal = distance(own, theirs)
            note = f"{num_equal} of {len(own.steps)} greedy tokens are equal"
            report.within(f"against: {kind}", "log-probabilities differ by", apart, limit, note)
