// HTTP's Basic login has no way out. A browser drops the one that it keeps when another is refused.

const request = new XMLHttpRequest();
request.open("GET", location.pathname, true, "signed-out", "signed-out");
request.onload = () => {
  if (request.status !== 401) return;
  document.querySelector("h1").textContent = "You are signed out";
  document.getElementById("signed-out").hidden = false;
  document.querySelector(".visitor")?.remove();
};
request.send();
