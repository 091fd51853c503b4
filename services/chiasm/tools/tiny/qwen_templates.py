"""Chat templates for the tiny checkpoints. They have Qwen's markup, with shorter instructions."""

_FRAME = """\
{% macro shown(content) %}
{% for part in ([{"type": "text", "text": content}] if content is string else content or []) %}
{% if part.type == "image" %}
{{ "<|vision_start|><|image_pad|><|vision_end|>" -}}
{% elif part.type == "video" %}
{{ "<|vision_start|><|video_pad|><|vision_end|>" -}}
{% else %}
{{ part.text -}}
{% endif %}
{% endfor %}
{% endmacro %}
{% set system = shown(messages[0].content) if messages[0].role == "system" else "" %}
{% if system or tools %}
<|im_start|>system
{{ system -}}
{% if tools %}
{{ "\\n\\n" if system }}<tools>
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
</tools>
{%- endif %}
<|im_end|>
{% endif %}
{% for turn in messages if turn.role != "system" %}
{% if turn.role == "tool" %}
{{ "<|im_start|>user" if loop.first or loop.previtem.role != "tool" }}
<tool_response>
{{ shown(turn.content) }}
</tool_response>{{ "<|im_end|>\\n" if loop.last or loop.nextitem.role != "tool" -}}
{% else %}
<|im_start|>{{ turn.role }}
{{ shown(turn.content) -}}
{% for call in turn.tool_calls or [] %}
{{ "\\n" if not loop.first or shown(turn.content) -}}
<tool_call>
CALL
</tool_call>
{%- endfor %}
<|im_end|>
{% endif %}
{% endfor %}
{{ "<|im_start|>assistant\\n" ~ OPENING if add_generation_prompt -}}
"""
_JSON_CALL = """\
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}"""
_XML_CALL = """\
<function={{ call.function.name }}>
{% for name, value in call.function.arguments | items %}
<parameter={{ name }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}
</function>"""
_REASONING = r"""("<think>\n\n</think>\n\n" if enable_thinking is false else "<think>\n")"""

VL_TEMPLATE = _FRAME.replace("CALL", _JSON_CALL).replace("OPENING", '""')
HYBRID_TEMPLATE = _FRAME.replace("CALL", _XML_CALL).replace("OPENING", _REASONING)
