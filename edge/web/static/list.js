// The list of recordings, of which only the visible rows are in the DOM, and the search results.

import { requestJson } from "./api.js";
import { addListener, createElement, getElement, setText } from "./dom.js";
import { formatCount, formatDate, formatError, formatProgress, formatSource, formatTime, formatTitle, joinFields, STATES } from "./format.js";

// It equals the height of "#list li" in style.css.
const ROW_HEIGHT = 68;
const OVERSCAN_ROWS = 10;
const SEARCH_DELAY_MILLISECONDS = 250;
const viewport = getElement("list-viewport");
const list = getElement("list");
const searchInput = getElement("search");
const itemsById = new Map();
let rows = [];
let selectedId = null;
let searchTimer;
let searchController;

// It dispatches "open" with { id, startSeconds }, and "change" when rows have changed.
export const listEvents = new EventTarget();
export const getRow = (id) => rows.find((row) => row.id === id);
export const hasPendingRows = () => rows.some((row) => row.state === "pending");
const dispatchOpen = (detail) => listEvents.dispatchEvent(new CustomEvent("open", { detail }));

export function createBadge(row) {
  const [label, className] = STATES[row.state];
  return createElement("span", { className: `badge ${className}` }, label);
}

export async function loadRows(shouldRescan = false) {
  const request = shouldRescan ? ["POST", "rescan"] : ["GET", "recordings"];
  const { recordings } = await requestJson(...request);
  const times = new Map(recordings.map((row) => [row, Date.parse(row.started) || 0]));
  rows = recordings.sort((first, second) => times.get(second) - times.get(first));
  setText("no-selection-title", rows.length ? "Choose a recording" : "No recordings yet");
  const recordHint = getElement("record-open").hidden ? "Copy" : "Press Record to make one. Or copy";
  setText(
    "no-selection-hint",
    rows.length
      ? "Pick one from the list, or search for something that was said."
      : `${recordHint} .lmic files into the library’s directory, then press Refresh.`,
  );
  renderStatus();
  renderRows();
  listEvents.dispatchEvent(new Event("change"));
}

export function updateRow(updatedRow) {
  rows = rows.map((row) => (row.id === updatedRow.id ? updatedRow : row));
  renderRows();
  listEvents.dispatchEvent(new Event("change"));
}

export function selectRow(id) {
  selectedId = id;
  renderRows();
}

/** Link to the recording of a running transcription `task`, unless that recording is open. */
export function showTranscriptionLink(task) {
  const row = task?.is_running && task.id !== selectedId && getRow(task.id);
  Object.assign(getElement("transcription-link"), { hidden: !row, onclick: () => dispatchOpen({ id: row.id }) });
  setText("transcription-link", row ? `Transcribing, ${formatProgress(task)}: ${formatTitle(row)}` : "");
}

function renderStatus() {
  if (searchInput.value.trim()) return;
  setText("list-status", joinFields(formatCount(rows.length, "recording"), hasPendingRows() && "checking…"));
}

function renderRows() {
  list.style.height = `${rows.length * ROW_HEIGHT}px`;
  const firstIndex = Math.max(Math.floor(viewport.scrollTop / ROW_HEIGHT) - OVERSCAN_ROWS, 0);
  const rowCount = Math.ceil(viewport.clientHeight / ROW_HEIGHT) + 2 * OVERSCAN_ROWS;
  const visibleRows = rows.slice(firstIndex, firstIndex + rowCount);
  const visibleIds = new Set(visibleRows.map((row) => row.id));
  for (const [id, item] of itemsById) {
    if (visibleIds.has(id)) continue;
    item.remove();
    itemsById.delete(id);
  }
  visibleRows.forEach((row, offset) => {
    if (!itemsById.has(row.id)) {
      const onclick = () => dispatchOpen({ id: row.id });
      itemsById.set(row.id, createElement("li", {}, createElement("button", { className: "row", onclick })));
    }
    const item = itemsById.get(row.id);
    // Items that are already in order are not moved, so they keep the focus.
    if (list.children[offset] !== item) list.insertBefore(item, list.children[offset] ?? null);
    renderRow(item, row, firstIndex + offset);
  });
}

function renderRow(item, row, index) {
  item.style.top = `${index * ROW_HEIGHT}px`;
  Object.assign(item, { ariaPosInSet: index + 1, ariaSetSize: rows.length });
  item.firstChild.ariaCurrent = row.id === selectedId;
  const serializedRow = JSON.stringify(row);
  if (item.serializedRow === serializedRow) return;
  item.serializedRow = serializedRow;
  const clockNotice = row.is_clock_synchronized === false ? "The recorder’s clock was not synchronized." : "";
  item.firstChild.replaceChildren(
    createElement("b", { dir: "auto" }, formatTitle(row)),
    createBadge(row),
    createElement(
      "span",
      { className: "muted subtitle" },
      createElement("span", { title: clockNotice }, joinFields(formatDate(row), formatSource(row))),
      createElement("span", {}, row.started ? formatTime(row.duration_seconds) : ""),
    ),
  );
}

function createMatchItem({ id, field, start_seconds: seconds, parts: [before, match, after] }) {
  const onclick = () => {
    for (const other of getElement("matches").querySelectorAll("button")) other.ariaCurrent = other === button;
    dispatchOpen({ id, startSeconds: seconds ?? undefined });
  };
  const button = createElement(
    "button",
    { className: "row", onclick },
    createElement("b", { dir: "auto" }, formatTitle(getRow(id) ?? { name: "New recording" })),
    createElement("span", { className: "badge" }, seconds === null ? field : formatTime(seconds)),
    createElement("span", { className: "context", dir: "auto" }, before, createElement("mark", {}, match), after),
  );
  return createElement("li", {}, button);
}

async function runSearch() {
  searchController?.abort();
  const { signal } = (searchController = new AbortController());
  const query = searchInput.value.trim();
  const matchList = getElement("matches");
  [viewport.hidden, matchList.hidden] = [Boolean(query), !query];
  matchList.replaceChildren();
  if (!query) return renderStatus();
  setText("list-status", "Searching…");
  try {
    const result = await requestJson("POST", "search", { query }, signal);
    const { matches, match_count: matchCount, unsearched_count: unsearchedCount } = result;
    matchList.replaceChildren(...matches.map(createMatchItem));
    const status = joinFields(
      matchCount ? formatCount(matchCount, "match", "matches") : "No matches. Try fewer words",
      matchCount > matches.length && `first ${matches.length} shown`,
      unsearchedCount && `${formatCount(unsearchedCount, "recording")} not transcribed`,
    );
    setText("list-status", status);
  } catch (error) {
    if (!signal.aborted) setText("list-status", formatError(error));
  }
}

addListener("search", "input", () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(runSearch, SEARCH_DELAY_MILLISECONDS);
});
addListener("rescan", "click", () => loadRows(true).catch((error) => setText("list-status", formatError(error))));
addListener("list-viewport", "scroll", renderRows);
addListener("list", "keydown", (event) => {
  const item = event.target.closest("li");
  const neighbor = { ArrowDown: item.nextSibling, ArrowUp: item.previousSibling }[event.key];
  if (!neighbor) return;
  event.preventDefault();
  neighbor.firstChild.focus();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, textarea, dialog")) return;
  event.preventDefault();
  searchInput.focus();
});
new ResizeObserver(renderRows).observe(viewport);
