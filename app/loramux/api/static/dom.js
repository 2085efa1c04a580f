// The page's markup is all in index.html. What the server says enters it as text, never as HTML.

export const byId = (id) => document.getElementById(id);

export const clone = (templateId) => byId(templateId).content.firstElementChild.cloneNode(true);

export const slot = (root, name) => root.querySelector(`[data-slot="${name}"]`);

/** Leaves equal text alone, so that a selection survives and a screen reader does not repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** For a paragraph that is hidden while it has nothing to say. */
export function setNote(element, text) {
  setText(element, text);
  element.hidden = !text;
}

/** A button that is `disabled` would drop the keyboard's focus. Its handler asks `isEnabled`. */
export const setEnabled = (button, enabled) => button.setAttribute("aria-disabled", !enabled);

export const isEnabled = (button) => button.getAttribute("aria-disabled") !== "true";

/** Run `change`. If it removes or hides the element that has the focus, `heir` takes it. */
export function keepingFocus(heir, change) {
  const focused = document.activeElement;
  change();
  if (focused.getClientRects().length === 0) heir.focus({ preventScroll: true });
}

export function fill(root, texts) {
  for (const [name, text] of Object.entries(texts)) setText(slot(root, name), text);
}

/**
 * Give `parent` one child for each item, in order, calling `update(child, item)`.
 * An item keeps the child that had its `name`, and with it the keyboard's focus.
 */
export function showList(parent, templateId, items, update) {
  const names = new Set(items.map((item) => item.name));
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (names.has(child.dataset.name)) kept.set(child.dataset.name, child);
    else child.remove();
  }
  items.forEach((item, index) => {
    const child = kept.get(item.name) ?? clone(templateId);
    child.dataset.name = item.name;
    update(child, item);
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}
