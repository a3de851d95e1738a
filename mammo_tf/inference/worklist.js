"use strict";
const getElement = (id) => document.getElementById(id);
const [viewer, enlarged] = [getElement("viewer"), getElement("enlarged")];
const rows = [...document.querySelectorAll("tbody tr")];
let currentIndex = -1;

function selectRow(index) {
  currentIndex = Math.min(Math.max(index, 0), rows.length - 1);
  rows[currentIndex].querySelector("button").focus();
}

function showExam(index) {
  if (!rows[index]) return;
  currentIndex = index;
  const isLoading = document.readyState === "loading";
  const isLoaded = !isLoading || getElement(`exam-${index + 1}`);
  const content = isLoaded ? getElement(`exam-${index}`).content.cloneNode(true) : "Loading…";
  getElement("exam").replaceChildren(content);
  if (!isLoaded) setTimeout(() => viewer.open && currentIndex === index && showExam(index), 100);
  if (!viewer.open) viewer.showModal();
  viewer.focus();
}

function toggleMarks() {
  getElement("marks").setAttribute("aria-pressed", !document.body.classList.toggle("unmarked"));
}

function closeViewer() {
  const lastIndex = currentIndex; // close() restores focus to the row that opened the dialog
  viewer.close();
  selectRow(lastIndex);
}

rows.forEach((row, index) => {
  row.addEventListener("click", () => showExam(index));
  row.addEventListener("focusin", () => viewer.open || (currentIndex = index));
});
getElement("exam").addEventListener("click", ({ target }) => {
  const enlargement = target.closest("button.mark")?.querySelector("template");
  if (!enlargement) return;
  enlarged.firstElementChild.replaceChildren(enlargement.content.cloneNode(true));
  enlarged.showModal();
});
const [showPrevious, showNext] = [() => showExam(currentIndex - 1), () => showExam(currentIndex + 1)];
const buttonActions = { marks: toggleMarks, previous: showPrevious, next: showNext, close: closeViewer };
Object.entries(buttonActions).forEach(([id, action]) => getElement(id).addEventListener("click", action));

const listShortcuts = {
  arrowdown: () => selectRow(currentIndex + 1),
  arrowup: () => selectRow(currentIndex - 1),
  home: () => selectRow(0),
  end: () => selectRow(rows.length),
};
const viewerShortcuts = { m: toggleMarks, arrowleft: showPrevious, arrowright: showNext, escape: closeViewer };
document.addEventListener("keydown", (event) => {
  const actions = enlarged.open ? { m: toggleMarks } : viewer.open ? viewerShortcuts : listShortcuts;
  const action = actions[event.key.toLowerCase()];
  if (!action || !rows.length || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});
