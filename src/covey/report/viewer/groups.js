// One group on the page: its prompt and pictures, and its rollouts side by side.

/** A string, or messages whose content is a string or a list of parts. */
function promptText(prompt, lastOnly = false) {
  if (!Array.isArray(prompt)) return asText(prompt ?? "");
  const part = (item) => item?.text ?? (item?.type ? `[${item.type}]` : asText(item));
  const content = ({ content }) => (Array.isArray(content) ? content.map(part).join(" ") : asText(content ?? ""));
  if (lastOnly || prompt.length === 1) return content(prompt.findLast((m) => m.role === "user") ?? prompt[0] ?? {});
  return prompt.map((message) => `${message.role}: ${content(message)}`).join("\n");
}

/** Text nodes, with matches of the search marked and control characters shown as their pictures. */
function highlighted(text, search) {
  const visible = text.replace(/[\0-\x08\x0b-\x1f]/g, (c) => String.fromCharCode(0x2400 + c.charCodeAt(0)));
  if (!search) return [visible];
  return visible.split(new RegExp(`(${search.source})`, "iu")).map((part, at) => (at % 2 ? el("mark", part) : part));
}

function pieceView(piece, search) {
  const marks = [
    piece.forced != null && ["forced", piece.forced, "Forced: the model read this but did not choose it, so it carries no loss."],
    piece.splice != null && ["splice", `${piece.splice} × ${piece.length}`, "Embeddings spliced into the context."],
    piece.edits && ["edit", `injection, layer ${piece.edits.join(", ")}`, "The layer's output was edited at this position."],
  ].filter(Boolean);
  const restart = piece.restart && el("span.restart", { "data-label": "the context restarts from the prompt" });
  const wrap = (inner, [kind, label, title]) => el(`span.${kind}`, { "data-label": label, title }, inner);
  return [restart, marks.reduce(wrap, highlighted(piece.text, search))];
}

function textView(pieces, text, search) {
  return el("div.text", pieces ? pieces.map((piece) => pieceView(piece, search)) : highlighted(text, search));
}

function rolloutView(rollout, search) {
  const { advantage, reward, failure } = rollout;
  const [edge, tone] = advantage > 0 ? [".up", ".good"] : advantage < 0 ? [".down", ".bad"] : ["", ""];
  const fact = ([name, value]) => el("span", `${name} ${value == null || typeof value === "number" ? figure(value) : asText(value)}`);
  const notes = Object.entries(rollout.notes ?? {});
  const isLong = ([, value]) => asText(value).length > 60;
  return el(
    `article.rollout${edge}`,
    el(
      "div.facts",
      el("b", `reward ${figure(reward)}`),
      el(`b${tone}`, `advantage ${advantage > 0 ? "+" : ""}${figure(advantage)}`),
    ),
    el(
      "div.facts.hint",
      Object.entries(rollout.rewards ?? {}).map(fact),
      el("span", counted(rollout.length, "token")),
      rollout.stop === "length" && el("span.bad", "cut off"),
    ),
    failure && el("div.text.bad", failure),
    textView(rollout.pieces, rollout.text, search),
    el("div.facts.hint", notes.filter((note) => !isLong(note)).map(fact)),
    notes.filter(isLong).map(([name, value]) => el("details", el("summary", name), textView(null, asText(value), search))),
  );
}

function groupView(group, search, following) {
  const run = runs[group.run];
  const pictures = group.pictures.filter((name) => run.pictures[name]);
  const follow = link({ run: group.run, stage: group.stage, prompt: group.id, order: "oldest" });
  return el(
    "div.group",
    el(
      "div.prompt",
      el(
        "div.heading",
        el("h3", runs.length > 1 && [dot(group.run), `${run.name} · `], `${group.stage} step ${group.step} · prompt ${group.id}`),
        group.no_signal && el("span.bad", `no signal: ${group.no_signal}`),
        !following && el("a.follow", { href: follow }, "Follow this prompt through training"),
      ),
      pictures.length > 0 && el(
        "div.pictures",
        pictures.map((name, at) => el("img", { src: `data:image/jpeg;base64,${run.pictures[name]}`, alt: `Picture ${at + 1}` })),
      ),
      textView(group.pieces, promptText(group.prompt), search),
      group.answer != null && el("div.text.hint", { "data-label": "answer" }, highlighted(asText(group.answer), search)),
    ),
    el("div.siblings", group.rollouts.map((rollout) => rolloutView(rollout, search))),
  );
}

/** A line of the list: where the group is, its mean reward, and a cell for each rollout's advantage. */
function summaryView(group, href) {
  const cell = ({ advantage }) => el(advantage > 0 ? "i.good" : advantage < 0 ? "i.bad" : "i");
  return el(
    "a",
    { href, "data-group": group.number },
    el("span.cells", group.rollouts.map(cell)),
    el("div", runs.length > 1 && dot(group.run), el("b", `step ${group.step}`), ` · reward ${figure(group.mean)}`),
    el("div.hint", `${group.id}: ${promptText(group.prompt, true).slice(0, 120)}`),
  );
}
