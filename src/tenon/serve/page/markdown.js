// Markdown to DOM nodes. Text only ever becomes text nodes, so nothing that a model writes can act as HTML.
// It draws replies that are still arriving: an open code fence runs to the end, and other open marks stay as text.

const MAX_DEPTH = 12; // of quotes, lists and emphasis; what lies deeper is shown as it was written

const FENCE = /^( *)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

// Spans are bounded, so that a long line of marks that never close cannot freeze the page.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<url>https?:\/\/[^\s()]{1,2000})\)/,
    /\*\*(?<strong>[^\s].{0,999}?)(?<!\s)\*\*(?!\*)/,
    /\*(?<em>[^\s*][^*\n]{0,999})(?<!\s)\*/,
    /(?<!\w)_(?<under>[^\s_][^_\n]{0,999})(?<!\s)_(?!\w)/,
    /~~(?<del>[^\s~].{0,999}?)~~/,
  ].map((part) => part.source).join("|"),
  "g",
);

export function render(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function element(tag, children = []) {
  const node = document.createElement(tag);
  for (const child of children) node.append(child);
  return node;
}

// Each reader takes the block that starts at lines[at], and returns [its node, the line after it], or nothing.
const READERS = [codeBlock, heading, rule, quote, list, table, paragraph];

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", [lines.join("\n")])];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at += 1;
      continue;
    }
    for (const read of READERS) {
      const found = read(lines, at, depth);
      if (found) {
        nodes.push(found[0]);
        at = found[1];
        break;
      }
    }
  }
  return nodes;
}

function endOfRun(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at += 1;
  return at;
}

const indentOf = (line) => line.length - line.trimStart().length;
const dedent = (line, spaces) => line.slice(Math.min(spaces, indentOf(line)));

function codeBlock(lines, at) {
  const [, indent, fence] = lines[at].match(FENCE) ?? [];
  if (!fence) return;
  const closes = (line) => line.trim().startsWith(fence) && !line.replaceAll(fence[0], "").trim();
  const end = endOfRun(lines, at + 1, (line) => !closes(line));
  const code = lines.slice(at + 1, end).map((line) => dedent(line, indent.length));
  return [element("pre", [element("code", [code.join("\n")])]), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = lines[at].match(HEADING) ?? [];
  if (marks) return [element(`h${marks.length}`, inline(text)), at + 1];
}

function rule(lines, at) {
  if (RULE.test(lines[at])) return [element("hr"), at + 1];
}

function quote(lines, at, depth) {
  const end = endOfRun(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  if (end > at) return [element("blockquote", blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const first = lines[at].match(ITEM);
  if (!first) return;
  const [, indent, number] = first;
  const node = element(number ? "ol" : "ul");
  if (number) node.start = Number(number);
  for (let item = first; item && !item[2] === !number; item = lines[at]?.match(ITEM)) {
    const end = endOfRun(lines, at + 1, (line) => !line.trim() || indentOf(line) >= indent.length + 2);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, item[0].length));
    node.append(element("li", blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
  }
  return [node, at];
}

const startsTable = (lines, at) => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");

function table(lines, at) {
  if (!startsTable(lines, at)) return;
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const row = (line, tag) => element("tr", cells(line).map((cell) => element(tag, inline(cell.trim()))));
  const end = endOfRun(lines, at + 2, (line) => line.includes("|"));
  return [element("table", [row(lines[at], "th"), ...lines.slice(at + 2, end).map((line) => row(line, "td"))]), end];
}

function paragraph(lines, at) {
  const continues = (line, index) =>
    line.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line)) && !startsTable(lines, index);
  const end = endOfRun(lines, at + 1, continues);
  return [element("p", inline(lines.slice(at, end).join("\n"))), end];
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(done, match.index), span(match.groups, depth + 1));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

function span({ escaped, code, label, url, strong, em, under, del }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", [code]);
  if (url) {
    // An image is shown as a link too: loading it would tell its host whatever the model put in the address.
    const link = element("a", inline(label, depth));
    return Object.assign(link, { href: url, title: url, target: "_blank", rel: "noopener noreferrer" });
  }
  return element(strong ? "strong" : del ? "del" : "em", inline(strong ?? del ?? em ?? under, depth));
}
