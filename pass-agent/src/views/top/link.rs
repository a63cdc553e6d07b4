//! Calls to the daemon, on a thread of their own so that a stalled daemon does not freeze the view.

use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use pass_common::{
    reason::Lane,
    record::Revoked,
    review::{self, Ruling},
};

use crate::{
    client::Client,
    config::Paths,
    protocol::{self, Count, ReviewView, RulingResult, Status},
    views::words,
};

const STATUS_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    Rule(Ruling),
    Revoke(Revoked),
    /// Fetch the query and body of the request in this review, which the log has only as hashes.
    Preview(String),
}

pub enum Answer {
    Message(String),
    /// A review's id, and what its request holds.
    Preview(String, String),
}

pub struct Link {
    orders: Sender<Order>,
    answers: Receiver<Answer>,
    statuses: Receiver<Option<Status>>,
    status: Option<(Status, Instant)>,
}

impl Link {
    pub fn start(paths: Paths) -> Self {
        let ((orders, inbox), (answer, answers), (report, statuses)) =
            (mpsc::channel(), mpsc::channel(), mpsc::channel());
        thread::spawn(move || {
            loop {
                let status =
                    Client::connect(&paths).and_then(|mut client| client.get(protocol::STATUS));
                let _ = report.send(status.ok());
                match inbox.recv_timeout(STATUS_EVERY) {
                    Ok(order) => {
                        let failure = |error| Answer::Message(format!("{error:#}"));
                        let _ = answer.send(carry_out(&paths, order).unwrap_or_else(failure));
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        });
        let first = statuses.recv_timeout(Duration::from_millis(300)).ok().flatten();
        Self { orders, answers, statuses, status: first.map(|status| (status, Instant::now())) }
    }

    pub fn send(&self, order: Order) {
        self.orders.send(order).expect("the thread runs until this is dropped");
    }

    /// What came of an order.
    pub fn take_answer(&self) -> Option<Answer> {
        self.answers.try_recv().ok()
    }

    /// `None` if the daemon is gone, or has not answered for a while.
    pub fn status(&mut self) -> Option<&Status> {
        if let Some(latest) = self.statuses.try_iter().last() {
            self.status = latest.map(|status| (status, Instant::now()));
        }
        self.status
            .as_ref()
            .filter(|(_, at)| at.elapsed() < 2 * STATUS_EVERY)
            .map(|(status, _)| status)
    }
}

fn carry_out(paths: &Paths, order: Order) -> Result<Answer> {
    let mut client = Client::connect(paths)?;
    let message = match order {
        Order::Preview(id) => {
            let open: Vec<ReviewView> = client.get(protocol::REVIEWS)?;
            let preview = open
                .into_iter()
                .find(|review| review.item.id == id)
                .and_then(|review| review.preview);
            return Ok(Answer::Preview(
                id,
                preview.unwrap_or("(the daemon does not have it)".into()),
            ));
        }
        Order::Revoke(revoked) => {
            format!(
                "Revoked. Live passes ended: {}.",
                client.post::<Count>(protocol::REVOKE, &revoked)?.count
            )
        }
        Order::Rule(ruling) => {
            let RulingResult { review, minted } = client.post(protocol::OWN_RULINGS, &ruling)?;
            let action = words::brief(&review.item.action);
            match (minted, review.status) {
                (Some(minted), _) if minted.lane == Lane::Fast => format!("Approved {action}."),
                (Some(minted), _) => format!(
                    "No pass despite the approval: {}: {}",
                    minted.reason,
                    minted.detail.unwrap_or_default()
                ),
                (None, review::Status::Open) => {
                    format!("Recorded. It waits for another key: {action}.")
                }
                (None, _) => format!("Denied {action}."),
            }
        }
    };
    Ok(Answer::Message(message))
}
