import { connect } from "./connection.js";
import * as tasks from "./tasks.js";
import { setUpChat, setUpCompletion } from "./streaming.js";

const tabs = [...document.querySelectorAll("[role=tab]")];
const visibleTabs = () => tabs.filter((tab) => !tab.hidden);
const panelOf = (tab) => document.getElementById(tab.getAttribute("aria-controls"));

function select(chosen) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === chosen);
    tab.tabIndex = tab === chosen ? 0 : -1;
    panelOf(tab).hidden = tab !== chosen;
  }
  if (chosen) panelOf(chosen).dispatchEvent(new Event("open"));
}

// "#/chat", since "#chat" would scroll the header away.
const hashOf = (tab) => `#/${panelOf(tab).id}`;
const selectFromHash = () => select(visibleTabs().find((tab) => hashOf(tab) === location.hash) ?? visibleTabs()[0]);

tabs.forEach((tab) => {
  tab.addEventListener("click", () => {
    select(tab);
    history.replaceState(null, "", hashOf(tab));
  });
  tab.addEventListener("keydown", (event) => {
    const [row, index] = [visibleTabs(), visibleTabs().indexOf(tab)];
    const target = { ArrowLeft: index - 1, ArrowRight: (index + 1) % row.length, Home: 0, End: -1 }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    row.at(target).focus();
    row.at(target).click();
  });
});
addEventListener("hashchange", selectFromHash);
document.addEventListener("model", ({ detail }) => {
  for (const tab of tabs) tab.hidden = !detail.tasks.includes(tab.dataset.task ?? panelOf(tab).id);
  document.querySelector("nav").hidden = false;
  document.getElementById("waiting").hidden = true;
  selectFromHash();
});

setUpCompletion(document.forms.complete);
setUpChat(document.forms.chat);
tasks.setUpAnswer(document.forms.answer);
tasks.setUpChoose(document.forms.choose);
tasks.setUpReason(document.forms.reason);
tasks.setUpSummarize(document.forms.summarize);
tasks.setUpRerank(document.forms.rerank);
tasks.setUpClassify(document.forms.classify);
tasks.setUpEntities(document.forms.entities);
tasks.setUpFillMask(document.forms["fill-mask"]);
tasks.setUpEmbeddings(document.forms.embeddings);
connect();
