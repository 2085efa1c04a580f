"""Chat templates written for these tests, each with the habits of one family of real ones."""

CALLS = (
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}"
    "{{ call.function.arguments | tojson }}</tool_call>{% endfor %}"
)
END = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

TEMPLATES = {
    # Prints each tool whole, so the order of its fields counts, and reads a message's other fields.
    "prints_tools": (
        "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}{% if m.name %} {{ m.name }}{% endif %}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}" + CALLS + "{{ m.tool_call_id }}{{ eos_token }}\n{% endfor %}" + END
    ),
    # Trims content, and takes the mere presence of a field for a call.
    "trims": (
        "{{ bos_token }}{% if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{% if 'tool_calls' in m %}" + CALLS + "{% endif %}"
        "{% if 'content' in m %}{{ m.content | trim }}{% else %}none{% endif %}[end]{% endfor %}"
        + END
    ),
    # Prints calls whole, marks text for training, and has a switch and a loop control.
    "prints_calls": (
        "{{ tools }}{% for m in messages %}{% if m.role == 'system' %}{% continue %}{% endif %}"
        "{% generation %}{{ m.content }}{{ m.tool_calls | default([]) | tojson }}"
        "{% endgeneration %}{{ m.thinking }}{% endfor %}"
        "{% if enable_thinking is false %}<think></think>{% endif %}" + END
    ),
    # Gives text parts another layout than plain text.
    "reads_parts": (
        "{{ tools }}{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}<{{ part.type }}>{{ part.text }}{% endfor %}"
        "{% endif %}" + CALLS + "\n{% endfor %}" + END
    ),
}

NOT_FOR_PARTS = {
    "fails": "{% for m in messages %}{{ '[' + m.content + ']' }}{% endfor %}",
    "prints_the_list": "{% for m in messages %}[{{ m.content }}]{% endfor %}",
    "drops_them": "{% for m in messages %}[{{ m.content if m.content is string }}]{% endfor %}",
}
