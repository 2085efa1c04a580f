// The form that asks for an API key, and the button that forgets it.

import { setKey } from "./api.js";
import { byId, setText } from "./dom.js";

/** `onKey` is called each time that a key has been entered. */
export function watchKeyForm(onKey) {
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    const key = byId("key").value.trim();
    // fetch would refuse such a header, in a way that looks like a failure of the network.
    if (!/^[\x20-\x7e\xa0-\xff]+$/.test(key)) {
      return setText(byId("key-error"), "That key is blank, or has a character that HTTP cannot carry.");
    }
    byId("key").value = "";
    setText(byId("key-error"), "");
    setKey(key);
    onKey();
  });
  byId("forget-key").addEventListener("click", () => {
    setKey("");
    startAfresh();
  });
}

/** Only a reload leaves nothing that one key typed or was shown for the next, not even to Undo. */
export function startAfresh() {
  byId("compare-form").reset();
  document.body.hidden = true;
  location.reload();
}
