"""A chat template that writes the same prompt in llama.cpp as in training.

llama.cpp puts a marker of its own where an image is, and passes it to the template as text.
SmolVLM's template would then write a space before it, which it never does before an image. So the
template is given image parts, and the markers go back in place of the image tokens that it writes.
"""

import json

_BEFORE = """\
{%- set tiletune = namespace(messages=[], parts=[], has_image=false, marker='') -%}
{%- for message in messages -%}
  {%- set tiletune.parts = [] -%}
  {%- set tiletune.has_image = false -%}
  {%- if message.content is string -%}
    {%- set given = [{'type': 'text', 'text': message.content}] -%}
  {%- else -%}
    {%- set given = message.content or [] -%}
  {%- endif -%}
  {%- for part in given -%}
    {%- for piece in (part.text or '').split('<__media') -%}
      {%- if loop.first -%}
        {%- set text = piece -%}
      {%- else -%}
        {%- set tiletune.has_image = true -%}
        {%- set tiletune.marker = '<__media' + piece.split('>')[0] + '>' -%}
        {%- set tiletune.parts = tiletune.parts + [{'type': 'image'}] -%}
        {%- set text = piece.split('>')[1:] | join('>') -%}
      {%- endif -%}
      {%- if text -%}
        {%- set tiletune.parts = tiletune.parts + [{'type': 'text', 'text': text}] -%}
      {%- endif -%}
    {%- endfor -%}
  {%- endfor -%}
  {%- if tiletune.has_image or not (TAKES_STRINGS or message.tool_calls) -%}
    {%- set turn = {'role': message.role, 'content': tiletune.parts} -%}
  {%- else -%}
    {%- set turn = message -%}
  {%- endif -%}
  {%- set tiletune.messages = tiletune.messages + [turn] -%}
{%- endfor -%}
{%- set messages = tiletune.messages -%}
{%- set tiletune_prompt %}"""
_AFTER = """{% endset -%}
{{- tiletune_prompt.replace(IMAGE, tiletune.marker or IMAGE) -}}"""


def with_media_markers(template: str, image_token: str) -> str:
    before = _BEFORE.replace("TAKES_STRINGS", json.dumps(" string" in template))
    # Jinja drops the newline that ends a template.
    return before + template.removesuffix("\n") + _AFTER.replace("IMAGE", json.dumps(image_token))
