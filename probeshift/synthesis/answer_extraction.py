"""Location of a reply's final answer. Every grader shares this step, and supplies only a parser."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from pydantic_core import from_json

from probeshift.data.reasoning import strip_reasoning

_MAX_SPAN_CHARACTERS = 2000
_MAX_SPAN_COUNT = 20
_MAX_BOX_COUNT = 100
_MAX_HEADER_COUNT = 10

_FIELD_PATTERN = re.compile(
    r"""["'](?:final[_ ]?)?answer["']\s*:\s*"""
    r"""(?:"(?P<string>(?:[^"\\\n]|\\.)*+)"|'(?P<quoted>[^'\n]*+)'|(?P<bare>\[[^\]]{0,500}\]|(?:[^,}\n]|,\d)++))"""
    r"|<(?:final_)?answer>(?P<tagged>(?:(?!<(?:final_)?answer>)(?s:.)){0,2000}?)(?:</(?:final_)?answer>|\Z)",
    re.IGNORECASE,
)
_BOX_PATTERN = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+(?P<bare>[^\s${][^\s$]*))")
_BRACE_PATTERN = re.compile(r"\\.|[{}]")
_BOX_SEPARATOR_PATTERN = re.compile(
    r"(?=.*(?:,|and|or))(?:[\s,$]|\\[()]|\\q?quad|\\text\{|\}|and|or|\w\s*=)+"
)
_STATEMENT_PATTERN = re.compile(
    # After `####`, a word or a numbered title is a Markdown heading.
    r"(?<!#)####(?!#)(?![ *]*(?:[a-z]{2}|\d+[.)] +\**[a-z]))"
    r"|(?<!check the )(?<!check our )(?<!verify the )(?<!verify our )"
    r"\b(?:answer|(?:correct|right|best) (?:option|choice))"
    r"(?:[*}]*\s?[:=\uff1a]"
    r"|(?: to (?:the|this) (?:question|problem))?\**(?: is| would be| should be| must be)\b"
    r"(?! (?:not|indeed correct|(?:in)?correct|wrong|right|valid|reasonable|consistent|helpful|based)\b)"
    r"| with the letter\b)"
    r"|^[#* ]*(?:final )?answer[* ]*$|答案[是为:\uff1a]",
    re.IGNORECASE | re.MULTILINE,
)
_STATEMENT_PREFIX_PATTERN = re.compile(r"(?:[\s:}]|\*+(?=[\s:])|\\[\[\]](?=\s)|\$\$(?=\s))*")
_SENTENCE_END_PATTERN = re.compile(r"\n|(?<=[^\s.\\])[.!?][*$]*\s")
_NEXT_QUESTION_PATTERN = re.compile(
    r"^[#*\[ ]*(?:(?:next|new|another) )?(?:question|problem|exercise|q|human|user)(?: ?#?\d+)?"
    r"(?:\**[:\]]|\**\.? *$)(?P<question>\s*.*(?:\n.+){0,5})|<\|(?:im_start|endoftext|eot_id|im_end)\|>",
    re.IGNORECASE | re.MULTILINE,
)
_QUESTION_DATA_PATTERN = re.compile(r"\d.*[?]|\?\s+\(?A[.)]", re.DOTALL)


class AnswerSpan(NamedTuple):
    text: str
    kind: Literal["delimited", "stated", "unmarked"]
    """`delimited`: a JSON field, a tag or a box. `stated`: the sentence after a marker such as "Answer:".
    `unmarked`: the entire reply."""


type SpanParser[Answer] = Callable[[AnswerSpan], Answer | None]


def _decode_field(match: re.Match[str]) -> str:
    if (string := match["string"]) is None:
        return (match["quoted"] or match["tagged"] or (match["bare"] or "").strip("[]")).strip().strip('"')
    # Models write \frac and \times without escaping the backslash, which JSON would read as a control character.
    with suppress(ValueError):
        return str(
            from_json(
                '"' + re.sub(r'(\\[\\"/]|\\u[0-9a-f]{4}|\\n(?![a-z]))|\\', _escape_backslash, string) + '"'
            )
        )
    return string


def _escape_backslash(match: re.Match[str]) -> str:
    return match[1] or "\\\\"


def _iter_boxes(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield (start, end, content) of each outermost, closed box."""
    offset = 0
    for box in list(_BOX_PATTERN.finditer(text))[-_MAX_BOX_COUNT:]:
        if box.start() < offset:
            continue
        offset, depth = box.end(), 1
        if box["bare"]:
            yield box.start(), box.end(), box["bare"]
            continue
        for brace in _BRACE_PATTERN.finditer(text, offset, offset + _MAX_SPAN_CHARACTERS):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                offset = brace.end()
                yield box.start(), offset, text[box.end() : brace.start()]
                break


def list_boxed_answers(text: str) -> list[tuple[int, str]]:
    """Return (offset, content) of each box. Boxes that form one list, as in "A and B", are joined by commas."""
    groups: list[tuple[int, list[str]]] = []
    previous_end = 0
    for start, end, content in _iter_boxes(text):
        if (
            groups
            and start - previous_end < 40
            and _BOX_SEPARATOR_PATTERN.fullmatch(text, previous_end, start)
        ):
            groups[-1][1].append(content.strip())
        else:
            groups.append((start, [content.strip()]))
        previous_end = end
    return [(start, ", ".join(dict.fromkeys(contents))) for start, contents in groups]


def _list_marked_spans(text: str) -> list[AnswerSpan]:
    """Return the boxes and the stated answers of `text`, last first."""
    spans = [(start, AnswerSpan(content, "delimited")) for start, content in list_boxed_answers(text)]
    for marker in list(_STATEMENT_PATTERN.finditer(text))[-_MAX_SPAN_COUNT:]:
        remainder = text[marker.end() : marker.end() + _MAX_SPAN_CHARACTERS]
        sentence = _SENTENCE_END_PATTERN.split(_STATEMENT_PREFIX_PATTERN.sub("", remainder, count=1), 1)[0]
        spans.append((marker.start(), AnswerSpan(sentence.strip().removesuffix("."), "stated")))
    return [span for _, span in sorted(spans, reverse=True)[:_MAX_SPAN_COUNT]]


def _parse_first[Answer](spans: list[AnswerSpan], parse_span: SpanParser[Answer]) -> Answer | None:
    return next((answer for span in spans if (answer := parse_span(span)) is not None), None)


def _find_marked_answer[Answer](text: str, parse_span: SpanParser[Answer]) -> Answer | None:
    """Parse the last readable answer field or tag. Without one, parse the last box or statement after them."""
    fields = list(_FIELD_PATTERN.finditer(text))[-_MAX_SPAN_COUNT:]
    spans = []
    for content in map(_decode_field, reversed(fields)):
        spans += [*_list_marked_spans(content), AnswerSpan(content[:_MAX_SPAN_CHARACTERS], "delimited")]
    return _parse_first([*spans, *_list_marked_spans(text[fields[-1].end() if fields else 0 :])], parse_span)


def _remove_next_question[Answer](text: str, parse_span: SpanParser[Answer]) -> str:
    """Cut `text` where a model that has answered continues with a question of its own."""
    for header in list(_NEXT_QUESTION_PATTERN.finditer(text))[:_MAX_HEADER_COUNT]:
        reply = text[: header.start()]
        if _find_marked_answer(reply, parse_span) is not None:
            return reply
        # Without a marker, the header could be a restatement of the task, so more evidence is required.
        is_new_task = header["question"] is None or (
            reply.endswith("\n\n")
            and _QUESTION_DATA_PATTERN.search(header["question"][:_MAX_SPAN_CHARACTERS])
        )
        if is_new_task and parse_span(AnswerSpan(reply, "unmarked")) is not None:
            return reply
    return text


def extract_answer[Answer](reply: str, parse_span: SpanParser[Answer]) -> Answer | None:
    """Find and parse the final answer of a reply.

    Reasoning blocks, and any further question that the model invented, are removed first. The answer is then
    the last readable JSON `answer` field or `<answer>` tag, or else the last readable box or statement. Only a
    reply without a field or tag falls back to its unmarked text.

    Args:
        reply: The generated text.
        parse_span: Returns the answer in a span, or None if it has none.

    Returns:
        The parsed answer, or None if the reply has no readable answer.
    """
    text = _remove_next_question(strip_reasoning(reply), parse_span)
    answer = _find_marked_answer(text, parse_span)
    if answer is not None or not text.strip() or _FIELD_PATTERN.search(text):
        return answer
    return parse_span(AnswerSpan(text, "unmarked"))
