//! What the keys do. Nothing changes on the node without a dialog that shows the whole action.

use pass_common::{
    action::Action,
    record::Revoked,
    review::{Decision, Item, Ruling},
    spelling::text_of,
};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::{
    link::{Answer, Order},
    panels::{Board, Row, Subject},
};
use crate::views::words::{self, NOT_ENFORCING};

const PANELS: usize = 6;
const SLOWED: usize = 2;
const PAGE: isize = 5;

#[derive(Default)]
pub struct Controls {
    /// Only sessions of this name or id are shown.
    pub session: Option<String>,
    /// A name that is being typed.
    pub typing: Option<String>,
    pub panel: usize,
    /// The key of the row that was moved to. Until then the cursor is on the first.
    chosen: Option<String>,
    pub dialog: Option<Dialog>,
    pub message: Option<String>,
}

/// It holds its own copy of what it shows, so rows that move meanwhile change nothing.
pub struct Dialog {
    pub title: String,
    pub facts: Vec<(String, String)>,
    /// Each key, its label and what it does.
    pub choices: Vec<(char, &'static str, Order)>,
    pub scroll: usize,
    /// Set once the last line has been on the screen.
    pub is_read: bool,
    /// The review whose request has yet to come from the daemon.
    pub lacks_preview: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Wish {
    Quit,
    Order(Order),
}

impl Controls {
    pub fn new(session: Option<String>) -> Self {
        Self { session, panel: SLOWED, ..Self::default() }
    }

    /// The row under the cursor, with its place in the panel.
    pub fn selected<'a>(&self, board: &'a Board) -> Option<(usize, &'a Row)> {
        let mut rows = board.panels[self.panel].rows.iter().enumerate();
        rows.clone().find(|(_, row)| Some(&row.key) == self.chosen.as_ref()).or(rows.next())
    }

    pub fn press(&mut self, key: KeyEvent, board: &Board) -> Option<Wish> {
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return (key.code == KeyCode::Char('c')).then_some(Wish::Quit);
        }
        self.message = None;
        if self.dialog.is_some() {
            return self.answer(key.code).map(Wish::Order);
        }
        if self.typing.is_some() {
            self.type_name(key.code);
            return None;
        }
        let selected = self.selected(board);
        match key.code {
            KeyCode::Char('q') => return Some(Wish::Quit),
            KeyCode::Char('?') => self.dialog = Some(help()),
            KeyCode::Char('/') => self.typing = Some(String::new()),
            KeyCode::Char('s') if self.session.is_none() => {
                self.session = selected.map(|(_, row)| row.session.clone())
            }
            KeyCode::Char('s') | KeyCode::Esc => self.session = None,
            KeyCode::Tab | KeyCode::Right => self.focus(self.panel + 1),
            KeyCode::BackTab | KeyCode::Left => self.focus(self.panel + PANELS - 1),
            KeyCode::Char(digit @ '1'..='6') => self.focus(digit as usize - '1' as usize),
            KeyCode::Enter => self.dialog = selected.map(|(_, row)| details(row)),
            KeyCode::Char(verb @ ('a' | 'd' | 'r' | 'R')) => {
                match confirmation(verb, selected.map(|(_, row)| row)) {
                    Ok(dialog) => self.dialog = Some(dialog),
                    Err(advice) => self.message = Some(advice.into()),
                }
            }
            code => {
                let rows = &board.panels[self.panel].rows;
                let (place, _) = selected?;
                self.chosen = Some(
                    rows[place.saturating_add_signed(step(code)?).min(rows.len() - 1)].key.clone(),
                );
            }
        }
        Some(Wish::Order(Order::Preview(self.dialog.as_ref()?.lacks_preview.clone()?)))
    }

    pub fn hear(&mut self, answer: Answer) {
        match (answer, &mut self.dialog) {
            (Answer::Message(message), _) => self.message = Some(message),
            (Answer::Preview(id, text), Some(dialog))
                if dialog.lacks_preview.as_ref() == Some(&id) =>
            {
                dialog.facts.push(("it holds".into(), text));
                dialog.lacks_preview = None;
            }
            _ => {}
        }
    }

    fn focus(&mut self, panel: usize) {
        (self.panel, self.chosen) = (panel % PANELS, None);
    }

    fn type_name(&mut self, code: KeyCode) {
        match (code, &mut self.typing) {
            (KeyCode::Char(letter), Some(name)) => name.push(letter),
            (KeyCode::Backspace, Some(name)) => _ = name.pop(),
            (KeyCode::Enter, name) => {
                self.session =
                    name.take().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty())
            }
            (KeyCode::Esc, name) => *name = None,
            _ => {}
        }
    }

    fn answer(&mut self, code: KeyCode) -> Option<Order> {
        let dialog = self.dialog.as_mut()?;
        if let Some(step) = step(code) {
            dialog.scroll = dialog.scroll.saturating_add_signed(step);
            return None;
        }
        let chosen = dialog
            .choices
            .iter()
            .find(|(key, ..)| code == KeyCode::Char(*key))
            .map(|(.., order)| order.clone());
        // An agent could pad an action, so that what matters lies below the fold.
        if matches!(&chosen, Some(Order::Rule(ruling)) if ruling.decision != Decision::Deny)
            && !dialog.is_read
        {
            self.message = Some("Scroll to the end of the action before you approve it.".into());
            return None;
        }
        if chosen.is_some()
            || matches!(code, KeyCode::Esc | KeyCode::Enter | KeyCode::Char('q' | 'n'))
        {
            (self.dialog, self.message) =
                (None, chosen.is_some().then(|| "Waiting for the daemon…".into()));
        }
        chosen
    }
}

fn step(code: KeyCode) -> Option<isize> {
    Some(match code {
        KeyCode::Down | KeyCode::Char('j') => 1,
        KeyCode::Up | KeyCode::Char('k') => -1,
        KeyCode::PageDown => PAGE,
        KeyCode::PageUp => -PAGE,
        KeyCode::End => isize::MAX,
        KeyCode::Home => isize::MIN,
        _ => return None,
    })
}

impl Dialog {
    fn new<L: Into<String>>(
        title: impl Into<String>,
        facts: impl IntoIterator<Item = (L, String)>,
    ) -> Self {
        let facts = facts.into_iter().map(|(label, value)| (label.into(), value)).collect();
        Self {
            title: title.into(),
            facts,
            choices: Vec::new(),
            scroll: 0,
            is_read: false,
            lacks_preview: None,
        }
    }
}

fn details(row: &Row) -> Dialog {
    let session = || ("session", row.session.clone());
    match &row.subject {
        Subject::Pass(_, facts) => Dialog::new("Pass", facts.clone()),
        Subject::Note => Dialog::new(
            "Session",
            [session(), ("id", row.session_id.to_string()), ("note", row.line.clone())],
        ),
        Subject::Review(item) => {
            let why = format!("{}: {}", item.reason, item.detail);
            let facts = [
                session(),
                ("wants", item.action.to_string()),
                ("why", why),
                ("until", format!("{:.0}", item.expires_at)),
            ];
            let lacks_preview = matches!(item.action, Action::Http(_)).then(|| item.id.clone());
            Dialog { lacks_preview, ..Dialog::new(format!("Review {}", item.id), facts) }
        }
        Subject::Receipt(time, receipt) => {
            let meaning = words::meaning(receipt.reason);
            let why = if receipt.observed {
                format!("{meaning} It was {NOT_ENFORCING}.")
            } else {
                meaning.into()
            };
            let first = [
                ("what", words::deed(receipt)),
                ("why", why),
                session(),
                ("time", format!("{time:.3}")),
            ];
            let serde_json::Value::Object(members) = serde_json::json!(**receipt) else {
                unreachable!("a receipt is an object")
            };
            let rest = members.iter().filter(|(key, value)| {
                !value.is_null() && !matches!(&***key, "operation" | "target" | "session")
            });
            // Hashes say the least, so they come last.
            let mut rest: Vec<_> = rest.collect();
            rest.sort_by_key(|(key, _)| {
                ["hash", "digest", "sha256", "nonce"].iter().any(|end| key.ends_with(end))
            });
            let text = |value: &serde_json::Value| {
                if value.is_object() { value.to_string() } else { text_of(value) }
            };
            let facts =
                first.into_iter().chain(rest.into_iter().map(|(key, value)| (&**key, text(value))));
            Dialog::new(format!("Receipt {}", receipt.receipt_sequence), facts)
        }
    }
}

fn confirmation(verb: char, row: Option<&Row>) -> Result<Dialog, &'static str> {
    // The hash is made here, of the action that is shown, so the ruling is for that alone.
    let rule = |item: &Item, decision| {
        Order::Rule(Ruling {
            review_id: item.id.clone(),
            action_hash: item.action.fingerprint(),
            decision,
        })
    };
    let (title, choices, row) = match (verb, row.map(|row| (&row.subject, row))) {
        ('a', Some((Subject::Review(item), row))) => {
            let (once, always) = (rule(item, Decision::Once), rule(item, Decision::Session));
            ("Approve this?", vec![('y', "once", once), ('s', "for the session", always)], row)
        }
        ('d', Some((Subject::Review(item), row))) => {
            ("Deny this?", vec![('y', "deny", rule(item, Decision::Deny))], row)
        }
        ('a' | 'd', _) => return Err("Choose something that waits in panel 3 first."),
        ('r', Some((Subject::Pass(id, _), row))) => (
            "Revoke this pass?",
            vec![('y', "revoke", Order::Revoke(Revoked::Pass(id.to_string())))],
            row,
        ),
        ('R', Some((_, row))) if !row.session_id.is_empty() => {
            let facts = [
                ("session", row.session.clone()),
                ("afterwards", "All that it asks for goes to review.".into()),
            ];
            let choices =
                vec![('y', "revoke", Order::Revoke(Revoked::Session(row.session_id.clone())))];
            return Ok(Dialog {
                choices,
                ..Dialog::new("Revoke all of this session's passes?", facts)
            });
        }
        _ => return Err("Choose a pass in panel 1 first."),
    };
    Ok(Dialog { title: title.into(), choices, ..details(row) })
}

fn help() -> Dialog {
    let keys = [
        ("1 to 6, Tab", "Choose a panel"),
        ("↑ ↓, j k", "Choose a row"),
        ("Enter", "Open its receipt, pass or review"),
        ("a, d", "Approve or deny what waits in panel 3"),
        ("r, R", "Revoke the pass, or all of its session's"),
        ("/", "Show only the session with the name that you type"),
        ("s, Esc", "Show only this row's session, or all again"),
        ("q", "Quit"),
    ];
    Dialog::new("Keys", keys.map(|(keys, what)| (keys, what.to_owned())))
}
