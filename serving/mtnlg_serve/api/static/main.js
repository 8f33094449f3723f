import { connect } from "./connection.js";
import { setUpAnswer, setUpChoose, setUpReason, setUpSummarize } from "./tasks.js";
import { setUpChat, setUpCompletion } from "./writing.js";

const tabs = [...document.querySelectorAll("[role=tab]")];
const panelOf = (tab) => document.getElementById(tab.getAttribute("aria-controls"));

function select(chosen) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === chosen);
    tab.tabIndex = tab === chosen ? 0 : -1;
    panelOf(tab).hidden = tab !== chosen;
  }
}

// "#/chat", since "#chat" would scroll the header away.
const addressOf = (tab) => `#/${panelOf(tab).id}`;
const selectFromAddress = () => select(tabs.find((tab) => addressOf(tab) === location.hash) ?? tabs[0]);

tabs.forEach((tab, index) => {
  tab.addEventListener("click", () => {
    select(tab);
    history.replaceState(null, "", addressOf(tab));
  });
  tab.addEventListener("keydown", (event) => {
    const target = { ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    tabs.at(target).focus();
    tabs.at(target).click();
  });
});
addEventListener("hashchange", selectFromAddress);

setUpCompletion(document.forms.complete);
setUpChat(document.forms.chat);
setUpAnswer(document.forms.answer);
setUpChoose(document.forms.choose);
setUpReason(document.forms.reason);
setUpSummarize(document.forms.summarize);
selectFromAddress();
connect();
