//! What a session may call. Root can make the same calls for any session.

use std::{rc::Rc, time::Duration};

use hyper::Method;
use pass_common::{pass, review::Status};
use tokio::{net::TcpStream, time::sleep};

use super::{Call, Flows, Reply, converse, json};
use crate::protocol::*;

/// A pass in either form, and an action.
const MAX_BODY: usize = 4 * pass::MAX_SIZE;

/// The kernel brings only this session's connections here, so nobody says who they are.
pub async fn serve_session(flows: Rc<Flows>, stream: TcpStream, session: String) {
    converse(stream, MAX_BODY, async move |call| route(&flows, call, Some(session.clone())).await)
        .await
}

/// Without a session, a pass is for the one that it names.
pub(super) async fn route(flows: &Flows, call: Call, session: Option<String>) -> Reply {
    let named = || {
        session.clone().ok_or_else(|| {
            anyhow::anyhow!("name the session, with --session NAME or ?session=NAME")
        })
    };
    match (&call.method, &*call.path) {
        (&Method::POST, PRESENT) => json(flows.present(call.body, session).await?),
        (&Method::POST, COMMIT) => json(flows.commit(call.parse()?, session).await?),
        (&Method::POST, ASK) => json(flows.ask(named()?, call.parse()?, false).await?),
        (&Method::POST, CHECK) => json(flows.ask(named()?, call.parse()?, true).await?),
        (&Method::POST, OUTCOME) => {
            let (session, report) = (named()?, call.parse()?);
            json(flows.jobs.call(move |engine| engine.report_outcome(&session, report)).await??)
        }
        (&Method::POST, CALLS) => json(flows.gate_calls(named()?, call.parse()?).await?),
        (&Method::POST, TOOLS) => {
            let (session, listing) = (named()?, call.parse()?);
            json(
                flows
                    .jobs
                    .call(move |engine| engine.note_wrapped_tools(&session, listing))
                    .await??,
            )
        }
        (&Method::GET, OWN_SESSION) => {
            let session = named()?;
            json(flows.jobs.call(move |engine| engine.show_session(&session)).await??)
        }
        (&Method::GET, DENIALS) => {
            let session = named()?;
            json(flows.jobs.call(move |engine| engine.denials(&session)).await??)
        }
        (&Method::GET, OWN_REVIEW) => {
            let (session, id) = (named()?, call.parameter("id").unwrap_or_default());
            // With `wait`, the answer comes once the review is over, or after half a minute.
            let looks = if call.parameter("briefly").is_some() { 50 } else { 300 };
            for _ in 0..call.parameter("wait").map_or(0, |_| looks) {
                let (session, id) = (session.clone(), id.clone());
                if flows.jobs.call(move |engine| engine.show_review(&session, &id)).await??.status
                    != Status::Open
                {
                    break;
                }
                sleep(Duration::from_millis(100)).await;
            }
            json(flows.jobs.call(move |engine| engine.show_review(&session, &id)).await??)
        }
        _ => Ok(None),
    }
}
