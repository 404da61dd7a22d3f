// This page is shown only to a browser that has no session, so its other tabs must clear.

new BroadcastChannel("session").postMessage(null);
sessionStorage.clear();

// After a wrong password, Back and Reload would otherwise offer to send it again.
history.replaceState(null, "", location.href);

addEventListener("pageshow", (event) => event.persisted && location.reload());
