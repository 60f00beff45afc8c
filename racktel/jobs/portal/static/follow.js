// Keeps a page current. While <main> has data-follow="SECONDS" it is fetched again, and only
// what differs is changed, so that focus, scroll, selection, open sections and zoom all stay.

const PATIENCE = 20_000; // ms; longer than the server waits for its store
const REST = 20; // times as long as a reply took, so that costly pages ask less often
const main = document.querySelector("main");
const notice = document.getElementById("connection");
let timer, isAsking, shownAt = new Date();
// Whether it shows a job's newest run. One that was opened on an earlier run stays there.
let isNewest = !main.dataset.next;

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.matches("[data-drawn], input, select, textarea") || old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  // Children are paired by id, or else in order. One that stays is not moved: it would lose focus.
  const kind = (node) => `${node.nodeName}#${node.id ?? ""}`;
  const unpaired = new Map();
  for (const child of [...old.childNodes].reverse()) {
    if (!unpaired.has(kind(child))) unpaired.set(kind(child), []);
    unpaired.get(kind(child)).push(child);
  }
  const pairs = [...fresh.childNodes].map((child) => [unpaired.get(kind(child))?.pop(), child]);
  for (const child of [...unpaired.values()].flat()) child.remove();
  let place = old.firstChild;
  for (const [kept, child] of pairs) {
    if (kept) update(kept, child);
    if (kept && kept === place) place = place.nextSibling;
    else if (kept?.nodeType === Node.ELEMENT_NODE) {
      while (place && place !== kept) { // these come later now
        const passed = place;
        place = place.nextSibling;
        passed.remove();
      }
      place = kept.nextSibling;
    } else old.insertBefore(kept ?? child, place);
  }
}

async function read(address) {
  const reply = await fetch(address, { signal: AbortSignal.timeout(PATIENCE) }).catch(() => null);
  const text = await reply?.text().catch(() => null);
  const page = new DOMParser().parseFromString(text ?? "", "text/html");
  if (reply?.ok && page.getElementById("main")) return page;
  const said = page.getElementById("error")?.textContent;
  const isSignedOut = reply?.ok || [401, 403].includes(reply?.status);
  throw new Error(said ?? (isSignedOut ? "Reload to sign in again." : "The server cannot be reached."));
}

async function refresh() {
  if (isAsking || document.hidden || !main.dataset.follow) return;
  clearTimeout(timer);
  isAsking = true;
  let took = 0;
  try {
    const began = performance.now();
    let page = await read(location.href);
    const next = page.getElementById("main").dataset.next;
    if (next && isNewest && !document.getElementById("error")) {
      page = await read(next);
      history.pushState(null, "", next + location.hash);
    }
    took = performance.now() - began;
    update(main, page.getElementById("main"));
    isNewest = !main.dataset.next;
    document.title = page.title;
    document.dispatchEvent(new Event("updated"));
    notice.textContent = "";
    shownAt = new Date();
  } catch (error) {
    const since = shownAt.toISOString().slice(11, 19);
    const text = `${error.message} This page is from ${since} UTC, and keeps trying.`;
    if (notice.textContent !== text && !document.getElementById("error")) notice.textContent = text;
  }
  isAsking = false;
  timer = setTimeout(refresh, Math.max(1000 * main.dataset.follow, Math.min(REST * took, 60_000)));
}

if (main.dataset.follow) timer = setTimeout(refresh, 1000 * main.dataset.follow);
document.addEventListener("visibilitychange", refresh);
addEventListener("online", refresh);
addEventListener("popstate", () => {
  isNewest = false; // or Back would lead to the next run again
  refresh();
});

// Browsers offer the clipboard only over HTTPS and on localhost. Elsewhere the text gets selected.
document.addEventListener("click", async ({ target }) => {
  const source = document.getElementById(target.dataset?.copy);
  if (!source) return;
  getSelection().selectAllChildren(source);
  const isCopied = await navigator.clipboard?.writeText(source.textContent).then(() => true, () => false);
  target.textContent = isCopied ? "Copied" : "Selected: now copy it";
});
