// The page of il.explore. It writes the trait `_choices`, and draws the others.
// Text from the model or the user only ever becomes a text node or an attribute.

const RAISED = "0,114,178";
const LOWERED = "213,94,0";
const PATIENCE_MS = 5000;
let ids = 0;

function make(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const newId = () => `instrlens-${Date.now()}-${ids++}`;
const range = (count) => Array.from({ length: count }, (_, at) => at);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const visible = (text) => text.replaceAll("\n", "↵");
const hint = (...children) => make("p", { class: "il-hint" }, ...children);
const section = (title, ...children) =>
  make("section", {}, make("div", { class: "il-title", role: "heading", "aria-level": 3 }, title), ...children);
const textBox = (title, attributes, ...children) =>
  make("div", {}, make("div", { class: "il-title" }, title), make("div", { class: "il-reply", ...attributes }, ...children));

/** The colour of a value from -1 to 1. It is translucent, so it suits any theme. */
const tint = (value) => `rgba(${value < 0 ? LOWERED : RAISED},${0.65 * Math.min(Math.abs(value), 1)})`;

function button(label, action) {
  const node = make("button", { type: "button" }, label);
  node.addEventListener("click", action);
  return node;
}

/** Whether a key is one of the notebook's chords, such as Ctrl+S or Shift+Enter, and not one that edits text. */
function isForNotebook({ key, ctrlKey, metaKey, altKey, shiftKey }) {
  if (key === "Enter") return ctrlKey || metaKey || altKey || shiftKey;
  const edits = shiftKey ? /^([vz]|Arrow.*|Home|End)$/i : /^([acvxyz]|Arrow.*|Home|End|Backspace|Delete)$/i;
  return (ctrlKey || metaKey) && !altKey && !edits.test(key);
}

/** Make `item` the one that the keys act on, within a container that holds the focus. */
function point(container, item, scroll) {
  container.querySelector(".il-cursor")?.classList.remove("il-cursor");
  item.classList.add("il-cursor");
  item.id ||= newId();
  container.setAttribute("aria-activedescendant", item.id);
  if (scroll) item.scrollIntoView({ block: "nearest", inline: "nearest" });
}

/** The prompt's tokens. Dragging marks some, and so do the keys. */
function promptPanel({ setup, choices, choose, watch, signal }) {
  const box = make("div", {
    class: "il-tokens", role: "listbox", tabindex: 0, "aria-label": "The prompt's tokens",
    "aria-multiselectable": true, "aria-orientation": "horizontal",
  });
  const chips = setup.tokens.map((text, at) => {
    const chip = make("span", { role: "option", "data-at": at, title: `token ${at}` }, visible(text));
    box.append(chip, text.includes("\n") ? make("br") : "");
    return chip;
  });
  const count = make("span");
  let cursor = choices().marked[0] ?? 0;
  let anchor = cursor;
  let kept = null; // During a drag, the tokens that stay marked besides it.

  /** The tokens from one to another. Those of one character, of which only the first has text, go together. */
  function stretch(one, other) {
    let first = Math.min(one, other);
    let last = Math.max(one, other);
    while (setup.joined.includes(first)) first--;
    while (setup.joined.includes(last + 1)) last++;
    return range(last - first + 1).map((step) => first + step);
  }
  const between = () => stretch(cursor, anchor);
  /** The token under the pointer, or else the nearest on the nearest line. */
  function tokenAt({ target, clientX, clientY }) {
    if (box.contains(target) && target.dataset.at !== undefined) return Number(target.dataset.at);
    const gap = (at, low, high) => Math.max(low - at, at - high, 0);
    const distance = (rect) => gap(clientY, rect.top, rect.bottom) * 1e4 + gap(clientX, rect.left, rect.right);
    const distances = chips.map((chip) => Math.min(...[...chip.getClientRects()].map(distance)));
    return distances.indexOf(distances.reduce((a, b) => Math.min(a, b)));
  }
  const mark = (positions) => choose({ marked: [...new Set(positions)].sort((a, b) => a - b) });
  function draw(positions) {
    const marked = new Set(positions);
    chips.forEach((chip, at) => chip.setAttribute("aria-selected", marked.has(at)));
    count.textContent = `${marked.size} of ${chips.length} tokens are marked. `;
  }
  function drag(event) {
    if (kept === null) return;
    cursor = tokenAt(event);
    point(box, chips[cursor], false);
    draw([...kept, ...between()]);
  }

  box.addEventListener("pointerdown", (event) => {
    const isOnScrollbar = event.target === box && event.offsetX >= box.clientWidth;
    if (event.button !== 0 || isOnScrollbar) return;
    event.target.releasePointerCapture(event.pointerId); // Or a finger's drag would stay on its first token.
    kept = event.ctrlKey || event.metaKey ? choices().marked : [];
    if (!event.shiftKey) anchor = tokenAt(event);
    drag(event);
  });
  document.addEventListener("pointermove", drag, { signal });
  document.addEventListener("pointerup", () => {
    if (kept !== null) mark([...kept, ...between()]);
    kept = null;
  }, { signal });
  document.addEventListener("pointercancel", () => {
    kept = null;
    draw(choices().marked);
  }, { signal });
  box.addEventListener("keydown", (event) => {
    if (isForNotebook(event)) return;
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -10, ArrowDown: 10, PageUp: -100, PageDown: 100 };
    const step = { ...steps, Home: -chips.length, End: chips.length }[event.key];
    const { marked } = choices();
    if (step !== undefined) {
      cursor = clamp(cursor + step, 0, chips.length - 1);
      point(box, chips[cursor], true);
      if (event.shiftKey) mark(between());
      else anchor = cursor;
    } else if (event.key === " " || event.key === "Enter") {
      const own = stretch(cursor, cursor);
      mark(marked.includes(cursor) ? marked.filter((at) => !own.includes(at)) : [...marked, ...own]);
    } else if (event.key === "Delete" || event.key === "Backspace") {
      mark([]);
    } else return;
    event.preventDefault();
  });

  point(box, chips[cursor], false);
  requestAnimationFrame(() => (box.scrollTop = chips[cursor].offsetTop - box.clientHeight / 2));
  watch(["_choices"], () => kept === null && draw(choices().marked));
  const help = "Drag over tokens, with Ctrl or ⌘ to add. Keys: arrows move, Shift+arrows mark, Space toggles, Delete clears.";
  return section("Span", box, hint(count, help));
}

/** The slider, and the file that can stand in for it. */
function controlsPanel({ choices, choose, watch }) {
  const { bias } = choices();
  const slider = make("input", {
    type: "range", min: Math.min(-4, Math.floor(bias)), max: Math.max(6, Math.ceil(bias)), step: 0.1,
  });
  const amount = make("output");
  const path = make("input", { type: "text", placeholder: "rule.safetensors", spellcheck: false });
  const load = () =>
    path.value.trim() && choose({ file: path.value.trim(), uses_given: false, loads: choices().loads + 1 });
  const back = button("Use the slider", () => {
    choose({ file: "", uses_given: false });
    slider.focus();
  });

  slider.addEventListener("input", () => choose({ bias: slider.valueAsNumber }));
  path.addEventListener("keydown", (event) => event.key === "Enter" && !isForNotebook(event) && load());
  path.value = choices().file;
  watch(["_choices"], () => {
    const now = choices();
    slider.value = now.bias;
    slider.disabled = Boolean(now.file) || now.uses_given;
    back.hidden = !slider.disabled;
    amount.textContent = `${now.bias.toFixed(2)} (×${Number(Math.exp(now.bias).toPrecision(3))})`;
  });
  return make(
    "section", { class: "il-controls" },
    make("span", {}, make("label", {}, "Boost ", slider), amount),
    make("span", {}, make("label", {}, "Saved method ", path), button("Load", load), back),
  );
}

/** Both replies. A token's shade is the attention that it gave the span. */
function repliesPanel({ model, watch }) {
  const columns = make("div", { class: "il-replies" });
  const legend = hint();

  function column(name, title, reply, top, otherwise) {
    const pieces = (reply?.pieces ?? []).map((piece, at) => {
      const chip = make("span", {}, piece);
      if (reply.mass) {
        chip.style.backgroundColor = tint(reply.mass[at] / top);
        chip.title = `attention on the span: ${reply.mass[at].toFixed(4)}`;
      }
      return chip;
    });
    const mean = reply?.mass && reply.mass.reduce((a, b) => a + b) / reply.mass.length;
    const notes = reply ? [...(reply.mass ? [`mean attention on the span ${mean.toFixed(3)}`] : []), ...reply.notes] : [otherwise];
    const node = textBox(title, { "data-reply": name }, ...pieces);
    node.append(hint(notes.join(" · ")));
    return node;
  }

  watch(["_replies", "_status"], () => {
    const { unsteered, steered } = model.get("_replies") ?? {};
    const { method, error } = model.get("_status") ?? {};
    const top = Math.max(0, ...(unsteered?.mass ?? []), ...(steered?.mass ?? []));
    columns.replaceChildren(
      column("unsteered", "Unsteered", unsteered, top, ""),
      column("steered", method || "Steered", steered, top, method || error ? "" : "Mark some tokens to steer toward."),
    );
    legend.textContent = top
      ? `A token's shade is the attention that it gave the span, as a mean over layers and heads. The strongest is ${top.toFixed(3)}.`
      : "";
  });
  return make("section", {}, columns, legend);
}

/**
 * A heat map with layers across. It is one stop for Tab, and the arrows move within it.
 * `describe(row, layer)` and `pick(row, layer)` get -1 for a label.
 */
function heatMap({ name, corner, labels, layers, describe, pick }) {
  const grid = make("div", { class: "il-grid", role: "grid", tabindex: 0, "aria-label": name });
  const readout = hint("\u00a0");
  const places = new Map();
  const lines = [corner, ...labels].map((label, line) =>
    range(layers + 1).map((column) => {
      const role = line === 0 ? "columnheader" : column === 0 ? "rowheader" : "gridcell";
      const cell = make("div", { role }, column === 0 ? label : line === 0 ? String(column - 1) : "");
      if (column === 0) cell.title = label;
      places.set(cell, [line - 1, column - 1]);
      return cell;
    }),
  );
  grid.append(...lines.map((cells) => make("div", { role: "row" }, ...cells)));
  const cellAt = (row, layer) => lines[row + 1][layer + 1];
  let cursor = [0, 0];

  function move(place, scroll) {
    cursor = place;
    point(grid, cellAt(...place), scroll);
    readout.textContent = describe(...place);
    cellAt(...place).setAttribute("aria-label", readout.textContent);
  }
  grid.addEventListener("pointerover", ({ target }) => {
    if (places.has(target)) readout.textContent = describe(...places.get(target));
  });
  grid.addEventListener("click", ({ target }) => {
    if (!places.has(target)) return;
    move(places.get(target), false);
    pick(...cursor);
  });
  grid.addEventListener("focus", () => move(cursor, false));
  grid.addEventListener("keydown", (event) => {
    if (isForNotebook(event)) return;
    const step = {
      ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1],
      PageUp: [-20, 0], PageDown: [20, 0], Home: [0, -layers], End: [0, layers],
    }[event.key];
    if (step) move([clamp(cursor[0] + step[0], -1, labels.length - 1), clamp(cursor[1] + step[1], -1, layers - 1)], true);
    else if (event.key === " " || event.key === "Enter") pick(...cursor);
    else return;
    event.preventDefault();
  });
  return { node: make("div", {}, grid, readout), grid, cellAt };
}

/** Each head's unsteered attention on the span. Picking heads or layers confines the boost to them. */
function headsPanel({ model, setup, choices, choose, watch }) {
  const every = setup.attention_layers.flatMap((layer) => range(setup.heads).map((head) => [layer, head]));
  const isLocked = () => Boolean(choices().file) || choices().uses_given;
  const map = heatMap({
    name: "Heads", corner: "layer", labels: range(setup.heads).map((head) => `head ${head}`), layers: setup.layers,
    describe(head, layer) {
      if (head < 0 && layer < 0) return "every head";
      if (layer >= 0 && !setup.attention_layers.includes(layer)) return `layer ${layer} has no attention`;
      if (head < 0 || layer < 0) return head < 0 ? `all of layer ${layer}` : `head ${head} of every layer`;
      const mass = model.get("_heads")?.[head][layer];
      return `layer ${layer}, head ${head}${mass === undefined ? "" : `: ${mass.toFixed(3)}`}`;
    },
    pick(head, layer) {
      if (isLocked()) return;
      const picked = new Set(choices().heads.map(String));
      const meant = every.filter(([l, h]) => (layer < 0 || l === layer) && (head < 0 || h === head)).map(String);
      const action = meant.every((key) => picked.has(key)) ? "delete" : "add";
      meant.forEach((key) => picked[action](key));
      choose({ heads: every.filter((pair) => picked.has(String(pair))) });
    },
  });
  map.grid.setAttribute("aria-multiselectable", true);
  for (const layer of range(setup.layers).filter((layer) => !setup.attention_layers.includes(layer))) {
    range(setup.heads).forEach((head) => map.cellAt(head, layer).setAttribute("aria-disabled", true));
  }
  const state = make("span");
  const clear = button("Boost every head", () => {
    choose({ heads: [] });
    map.grid.focus();
  });

  watch(["_choices", "_heads"], () => {
    const picked = new Set(isLocked() ? [] : choices().heads.map(String));
    const mass = model.get("_heads");
    const top = Math.max(0, ...(mass?.flat() ?? []));
    for (const [layer, head] of every) {
      const cell = map.cellAt(head, layer);
      cell.setAttribute("aria-selected", picked.has(String([layer, head])));
      cell.style.backgroundColor = tint(top && mass[head][layer] / top);
    }
    clear.hidden = !picked.size;
    const boosted = picked.size ? `${picked.size} of ${every.length}` : `All ${every.length}`;
    const advice = isLocked()
      ? "The method has its own heads."
      : `${boosted} heads are boosted. Click a cell, or the number of a layer, to pick it. `;
    state.textContent = (top ? `The strongest is ${top.toFixed(3)}. ` : "") + advice;
  });
  return section("Heads: unsteered attention on the span", map.node, hint(state, clear));
}

/** The pair's patch map, and the top tokens at the cell that was clicked. */
function patchesPanel({ model, setup, choices, choose, watch }) {
  const holder = make("div", {}, hint("It follows the replies."));
  const top = make("div", { class: "il-top", "aria-live": "polite" });
  let map = null;

  watch(["_patches"], () => {
    if (!model.get("_patches")) return;
    const { effect, first, labels, prompts, summary } = model.get("_patches");
    map = heatMap({
      name: "Patch map", corner: "layer", layers: setup.layers,
      labels: labels.map(visible),
      describe: (row, layer) =>
        row < 0 || layer < 0 ? "\u00a0" : `layer ${layer}, token ${first + row}: ${effect[row][layer]?.toFixed(3) ?? "undefined"}`,
      pick: (row, layer) => row >= 0 && layer >= 0 && choose({ cell: [layer, first + row] }),
    });
    map.grid.classList.add("il-wide-labels");
    effect.forEach((values, row) =>
      values.forEach((value, layer) => (map.cellAt(row, layer).style.backgroundColor = tint(value ?? 0))),
    );
    const piece = (text, at) => (prompts.Base[at] === prompts.Source[at] ? text : make("mark", {}, text));
    const both = Object.entries(prompts).map(([name, pieces]) => textBox(name, { "data-prompt": name }, ...pieces.map(piece)));
    holder.replaceChildren(make("div", { class: "il-replies" }, ...both), hint(summary), map.node);
    if (map.grid.scrollHeight > map.grid.clientHeight) holder.append(hint("Scroll the map for the later tokens."));
  });
  watch(["_patches", "_choices", "_top"], () => {
    const { cell } = choices();
    const found = model.get("_top");
    if (!map) return;
    map.grid.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
    if (cell) map.cellAt(cell[1] - model.get("_patches").first, cell[0]).setAttribute("aria-selected", true);
    if (!found || String(found.cell) !== String(cell)) {
      top.replaceChildren(hint(cell ? "Working…" : "Click a cell for the top tokens there."));
      return;
    }
    const row = ([text, share]) => make("tr", {}, make("td", {}, JSON.stringify(text)), make("td", {}, share.toFixed(3)));
    const table = ([name, title]) =>
      make("table", { "data-top": name }, make("tr", {}, make("th", { colspan: 2 }, title)), ...found.columns[name].map(row));
    top.replaceChildren(...Object.entries(found.titles).map(table));
  });
  return section("Patching one token, unsteered: 0 is the base, and 1 (blue) the source", holder, top);
}

/** A slider through the layers, and the reply with the rule patched out at each. */
function layersPanel({ model, setup, choices, choose, watch }) {
  const slider = make("input", { type: "range", min: 0, max: setup.layers - 1, step: 1 });
  const amount = make("output");
  const strip = make("div", { class: "il-strip", "aria-hidden": true });
  const columns = make("div", { class: "il-replies" }, hint("It follows the replies."));
  const sign = ({ verdict }) => (verdict === "passes" ? "✓" : verdict === "fails" ? "✗" : "!");
  const sourcePrompt = hint();
  const heading = make("span", {}, "The unsteered reply, with the rule taken out from one layer upward");
  const finding = make("p", { class: "il-finding" });

  slider.addEventListener("input", () => choose({ layer: slider.valueAsNumber }));
  strip.addEventListener("click", ({ target }) => target.dataset.layer && choose({ layer: Number(target.dataset.layer) }));
  watch(["_layers", "_choices"], () => {
    const { layer } = choices();
    slider.value = layer;
    amount.textContent = layer;
    if (!model.get("_layers")) return;
    const { base, source, patched, title, finding: found, check, source_title, source_prompt } = model.get("_layers");
    const mark = (reply, at) =>
      make("span", { "data-layer": at, "data-verdict": reply.verdict, "aria-current": at === layer, title: `layer ${at}: ${reply.verdict}` }, `${at}\n${sign(reply)}`);
    const box = (label, name, reply) => textBox(`${label}: ${sign(reply)} ${reply.verdict}`, { "data-reply": name }, reply.text);
    strip.replaceChildren(...patched.map(mark));
    columns.replaceChildren(box("With the rule", "base", base), box(`From layer ${layer} upward`, "patched", patched[layer]), box(source_title, "source", source));
    heading.textContent = title;
    finding.textContent = found;
    sourcePrompt.textContent = `${check} The prompt ${source_title.toLowerCase()}: ${visible(source_prompt)}`;
  });
  const controls = make("div", { class: "il-controls" }, make("span", {}, make("label", {}, "Layer ", slider), amount), strip);
  return section(heading, finding, controls, columns, sourcePrompt);
}

/** Whether work is under way or the kernel is gone, and any error or warning. */
function statusPanel({ root, model, choices, watch, signal }) {
  const state = make("span", { role: "status", class: "il-hint" });
  const problems = make("div", { role: "alert" });
  let shown = "";
  let isGone = false;
  let waiting;

  function noteGone() {
    isGone = true;
    root.dataset.state = "gone";
    state.textContent = "The kernel is gone. Run the notebook's cells again to use this.";
  }
  // Only JupyterLab shows a widget its kernel. Elsewhere, the silence is noticed.
  const kernel = model.widget_manager?.kernel;
  const onStatus = (_, status) => ["restarting", "autorestarting", "terminating", "dead"].includes(status) && noteGone();
  kernel?.statusChanged?.connect(onStatus);
  kernel?.disposed?.connect(noteGone);
  signal.addEventListener("abort", () => kernel?.statusChanged?.disconnect(onStatus));

  watch(["_status", "_choices"], () => {
    clearTimeout(waiting);
    if (isGone) return;
    const status = model.get("_status");
    const isCurrent = status?.revision === choices().revision;
    root.dataset.state = !isCurrent ? "stale" : status.is_done ? "done" : "busy";
    state.textContent = root.dataset.state === "done" ? "Up to date" : "Working…";
    if (!isCurrent) {
      waiting = setTimeout(() => isGone || (state.textContent = "The kernel doesn't answer. It is busy, or it is gone."), PATIENCE_MS);
    }
    const lines = [...(status?.error ? [`Error: ${status.error}`] : []), ...(status?.warnings ?? []).map((text) => `Warning: ${text}`)];
    if (String(lines) !== shown) problems.replaceChildren(...lines.map((text) => make("p", { class: "il-problem" }, text)));
    shown = String(lines);
  });
  return make("div", { class: "il-status" }, state, problems);
}

/** The code that gives the same replies. */
function codePanel({ model, watch }) {
  const code = make("textarea", { readonly: "", rows: 10, wrap: "off", "aria-label": "Code", hidden: "" });
  const toggle = button("Code", () => {
    code.hidden = !code.hidden;
    toggle.setAttribute("aria-expanded", !code.hidden);
  });
  toggle.setAttribute("aria-expanded", false);
  code.addEventListener("focus", () => code.select());
  watch(["_status"], () => (code.value = model.get("_status")?.code ?? ""));
  return make("section", {}, toggle, code);
}

/** Keep the notebook's still view the same as this one. After a reload, JupyterLab lets no kernel update an output. */
function keepStill({ model, setup, watch }) {
  watch(["_still_html"], () => {
    const html = model.get("_still_html");
    for (const { outputs } of (html && model.widget_manager?.context?.model?.cells) || []) {
      for (const at of range(outputs?.length ?? 0)) {
        const output = outputs.get(at).toJSON();
        const old = [output.data?.["text/html"]].flat().join("");
        if (old.includes(setup.still) && old !== html) outputs.set(at, { ...output, data: { ...output.data, "text/html": html } });
      }
    }
  });
}

/** JupyterLab's single keys stay out of the widget, as one of them deletes the cell. Its chords get through. */
function shareKeys({ root, signal }) {
  window.addEventListener("keydown", (event) => {
    if (root.contains(event.target)) event.target.toggleAttribute("data-lm-suppress-shortcuts", !isForNotebook(event));
  }, { capture: true, signal });
  root.addEventListener("keydown", (event) => event.defaultPrevented && event.stopPropagation());
}

function render({ model, el }) {
  const root = make("div", { class: "instrlens-explorer tex2jax_ignore mathjax_ignore" });
  const closing = new AbortController();
  const setup = model.get("_setup");
  const choices = () => model.get("_choices");
  const page = {
    root, model, setup, choices, signal: closing.signal,
    choose(changes) {
      model.set("_choices", { ...choices(), ...changes, revision: choices().revision + 1 });
      model.save_changes();
    },
    watch(traits, draw) {
      for (const trait of traits) {
        model.on(`change:${trait}`, draw);
        closing.signal.addEventListener("abort", () => model.off(`change:${trait}`, draw));
      }
      draw();
    },
  };
  const panels = [promptPanel, controlsPanel, statusPanel, repliesPanel, setup.has_rule && layersPanel, headsPanel, setup.has_pair && patchesPanel, codePanel];
  root.append(make("style", {}, `.${setup.still} { display: none; }`), ...panels.filter(Boolean).map((panel) => panel(page)));
  keepStill(page);
  shareKeys(page);
  el.append(root);
  return () => closing.abort();
}

export default { render };
