"""Prints a crate's public API, one promise a line, from the folder of pages that rustdoc made.

    python3 scripts/list_api.py target/doc/loopgroup

A compatible change only adds lines. So what callers cannot see is left out, such as the names of
parameters, and what must not grow is on one line, such as the variants of an exhaustive enum.
"""

import html
import re
import sys
from pathlib import Path

DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.S)
MEMBER = re.compile(r'<section id="(impl(?=-)|\w+(?=\.))[^"]*"([^>]*)>.*?class="code-header">(.*?)</h[34]>', re.S)
FIELD = re.compile(r'<span id="(?:structfield|variant\.(\w+)\.field)\..*?<code>(.*?)</code>', re.S)
# These sections describe other types, or follow from what is listed.
DERIVED = re.compile(r'<h2 id="(deref-methods|blanket-implementations).*?(?=<h2 id="[^"]*" class="section-header"|\Z)', re.S)
NO_PROMISE = re.compile(r"(!\w+|\b(Drop|Freeze|UnsafeUnpin)) for ")


def plain(markup):
    markup = re.sub(r"<summary.*?</summary>", "", markup, flags=re.S)
    text = html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div")))
    text = " ".join(text.replace("ⓘ", "").split())
    text = re.sub(r",? \)", ")", text.replace("( ", "("))
    return re.sub(r"(?:(?<=\()|(?<=, ))(?!self:)[a-z_][a-z0-9_]*: ", "", text).rstrip(",; ")


def promises(path, kind, page):
    declaration = plain(DECLARATION.search(page)[1])
    if kind == "trait":
        required = ", ".join(sorted(re.findall(r'id="tymethod\.(\w+)"', page)))
        declaration = f"{declaration.split(' {')[0]}; requires [{required}]"
    elif "#[non_exhaustive]" in declaration or "private fields" in declaration:
        declaration = declaration.split(" {")[0].replace("(/* private fields */)", "")
    yield f"{path}: {declaration}"

    for variant, field in FIELD.findall(page):
        yield f"{path}: {variant}.{plain(field)}"

    scope = ""
    for role, attributes, header in MEMBER.findall(DERIVED.sub("", page)):
        header = plain(header)
        if role == "impl":
            scope = header
            if " for " in header and not NO_PROMISE.search(header):
                yield f"{path}: {header}"
        elif role == "associatedtype" or "trait-impl" not in attributes:
            yield f"{path}: {scope} {{ {header} }}" if scope else f"{path}: {header}"


def main(root):
    lines = set()
    for file in root.rglob("*.html"):
        page = file.read_text(encoding="utf-8")
        if 'http-equiv="refresh"' in page or file.name == "all.html":
            continue
        module = "::".join(file.relative_to(root.parent).parent.parts)
        if file.name == "index.html":
            lines.add(f"{module}: mod")
            lines.update(f"{module}::{name}: use" for name in re.findall(r'id="reexport\.(\w+)"', page))
        else:
            kind, name = file.stem.split(".")
            lines.update(promises(f"{module}::{name}", kind, page))
    if not lines:
        sys.exit(f"there are no pages in {root}")
    print(*sorted(lines), sep="\n")


main(Path(sys.argv[1]))
