//! The admin API in a fleet: what is published to all nodes, and what goes to the node that has
//! the session. All else is served as on a lone node.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use hyper::Method;
use jiff::Timestamp;
use pass_common::{
    record::{Price, Revoked, TrustedKey},
    review::Ruling,
    state::node_of,
    statement::Statement,
    verifier,
};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Admin, Call, Node, Reply, json};
use crate::{
    fleet::{Answer, Fact, Fleet, Forwarded},
    installed,
    protocol::*,
};

/// What one node may ask of another. Commits and secrets never pass through etcd.
const FORWARDED: [&str; 12] = [
    STATUS,
    SESSIONS,
    UPDATE_SESSION,
    CLOSE_SESSION,
    ISSUE,
    PRESENT,
    ASK,
    CHECK,
    OWN_SESSION,
    OWN_REVIEW,
    RULINGS,
    OWN_RULINGS,
];

impl<N: Node> Admin<N> {
    /// Root's calls.
    pub(super) async fn route_root(&self, call: Call, caller: u32) -> Reply {
        let Some(fleet) = &self.fleet else {
            ensure!(
                !call.path.starts_with(FLEET) && call.parameter("node").is_none(),
                "this node is in no fleet; add [fleet] to its configuration, and restart the daemon"
            );
            return self.route(call, caller).await;
        };
        let jobs = &self.flows.jobs;
        let spread = async |count, fact| {
            let nodes = fleet.confirm(fleet.publish(fact).await?).await;
            json(Count { count, nodes: Some(nodes) })
        };
        match (&call.method, &*call.path) {
            (&Method::POST, REVOKE) => json(self.revoke_everywhere(fleet, call.parse()?).await?),
            (&Method::POST, RESUME) => {
                let mandate: String = call.parse()?;
                let name = mandate.clone();
                spread(
                    jobs.call(move |engine| engine.resumable(&name)).await??.len(),
                    Fact::Resumption(mandate),
                )
                .await
            }
            (&Method::POST, CREDENTIALS) => {
                let signed: Statement = call.parse()?;
                let (own, fact) = (signed.clone(), Fact::Credential(signed));
                let view = jobs.call(|engine| engine.add_shared_credential(own)).await??;
                spread(0, fact).await.context("only this node has the credential; add it again")?;
                json(view)
            }
            (&Method::POST, PRICES) => {
                let price = Price { as_of: Some(Timestamp::now()), ..call.parse()? };
                crate::engine::check_price(&price)?;
                spread(0, Fact::Price(price)).await.and_then(|_| json(()))
            }
            (&Method::GET, REVIEWS) => {
                self.with_others_reviews(jobs.call(|engine| engine.list_reviews(None)).await??)
                    .await
            }
            (&Method::GET, NODES) => json(fleet.nodes().await?),
            (&Method::GET, FLEET) => {
                let trusted = jobs
                    .call(|engine| Some(engine.membership()?.issuers.values().cloned().collect()));
                let (issuers, mandates) =
                    (trusted.await?.unwrap_or_default(), fleet.mandates().await?);
                json(FleetView { issuers, mandates, sessions: fleet.listed().await? })
            }
            (&Method::POST, FORGET) => json(fleet.forget(&call.parse::<String>()?).await?),
            (&Method::POST, TRUST) => {
                let issuer: TrustedKey = call.parse()?;
                issuer.key.verifying()?;
                spread(0, Fact::Issuer(issuer)).await
            }
            (&Method::POST, DISTRUST) => spread(0, Fact::Distrust(call.parse()?)).await,
            (&Method::POST, INSTALL) => {
                let SharedMandate { name, source } = call.parse()?;
                installed::check_name(&name)?;
                source.iter().try_for_each(|source| {
                    installed::check_source(source, &self.flows.planner.config.borrow()).map(drop)
                })?;
                spread(0, Fact::Mandate { name, source }).await
            }
            (&Method::POST, AMEND) => {
                let source: Source = call.parse()?;
                let name = installed::check_source(&source, &self.flows.planner.config.borrow())?;
                let mut sessions = self.sessions_everywhere(fleet).await?;
                sessions.retain(|session| session.mandate.as_ref() == Some(&name));
                ensure!(
                    !sessions.is_empty(),
                    "no open session in the fleet has a mandate named {name:?}; `pass-agent fleet show` lists them"
                );
                let revoked = sessions.iter().filter(|session| session.is_fixed).count();
                let revision = fleet.publish(Fact::Amendment { name, source }).await?;
                let nodes = Some(fleet.confirm(revision).await);
                json(Amended { given: Count { count: sessions.len() - revoked, nodes }, revoked })
            }
            _ => match self.forward_if_remote(&call).await? {
                Some(answer) => Ok(Some(answer)),
                None => self.route(call, caller).await,
            },
        }
    }

    /// The answer of the node that the call is for, if that is another.
    pub(super) async fn forward_if_remote(&self, call: &Call) -> Reply {
        let Some(fleet) = self.fleet.as_ref().filter(|_| may_forward(call)) else {
            return Ok(None);
        };
        let node = self.addressee(fleet, call).await?;
        let Some(node) = node.filter(|node| *node != fleet.node) else { return Ok(None) };
        let Call { method, path, query, body, .. } = call;
        let body = str::from_utf8(body).context("the request is not UTF-8 text")?.into();
        let call = Forwarded {
            method: method.to_string(),
            path: path.clone(),
            query: query.clone(),
            body,
        };
        Ok(Some(fleet.forward(&node, call).await??.get().into()))
    }

    pub async fn serve_forwarded(
        &self,
        Forwarded { method, path, query, body }: Forwarded,
    ) -> Answer {
        let serve = async {
            // The caller gives up before a long wait for a review would end.
            let query = format!("{query}&briefly");
            let call =
                Call { method: method.parse()?, path, query, limit: body.len(), body: body.into() };
            ensure!(may_forward(&call), "no node does this for another");
            let answer =
                self.route(call, 0).await?.context("the API has no such method and path")?;
            Ok(RawValue::from_string(String::from_utf8(answer)?)?)
        };
        serve.await.map_err(Failure::from)
    }

    pub(super) async fn with_others_reviews(&self, mut reviews: Vec<ReviewView>) -> Reply {
        if let Some(fleet) = &self.fleet {
            let others = |review: &ReviewView| {
                node_of(&review.item.session) != Some(&fleet.node)
                    && Timestamp::now() < review.item.expires_at
            };
            // While etcd is away no approval would mint a pass, so nothing is lost by the error.
            reviews.extend(fleet.listed().await?.into_iter().filter(others));
            reviews.sort_by_key(|review| review.item.expires_at);
        }
        json(reviews)
    }

    /// Here first, and without waiting for that to reach the disk.
    async fn revoke_everywhere(&self, fleet: &Fleet, mut revoked: Revoked) -> Result<Count> {
        let mut here = None;
        if let Revoked::Session(name) | Revoked::Epoch(Some(name)) = &mut revoked {
            let id = self.session_elsewhere(fleet, name).await?;
            here = Some(id.is_none());
            *name = id.map_or(name.clone(), Into::into);
        }
        crate::engine::check_revocation(&revoked)?;
        let own = revoked.clone();
        let ended =
            (here != Some(false)).then(|| self.flows.jobs.send(|engine| engine.revoke(own)));
        let published = match here {
            Some(true) => None,
            _ => Some(fleet.publish(Fact::Revocation(revoked)).await),
        };
        let count = match ended {
            Some(ended) => {
                self.flows.settled(ended.await.context("the daemon is stopping")??).await.count
            }
            None => 0,
        };
        let only_here =
            if here.is_none() { "it is revoked on this node ALONE" } else { "nothing is revoked" };
        let nodes = match published {
            Some(revision) => Some(fleet.confirm(revision.map_err(|error| anyhow!("{only_here}: {error:#}; run this again once etcd is back, or on another node"))?).await),
            None => None,
        };
        Ok(Count { count, nodes })
    }

    async fn addressee(&self, fleet: &Fleet, call: &Call) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Named {
            session: String,
        }
        if let Some(node) = call.parameter("node").filter(|_| call.path != RULINGS) {
            return Ok(Some(fleet.find_node(&node).await?.id));
        }
        let session = match &*call.path {
            RULINGS => {
                self.reviews_session(
                    fleet,
                    serde_json::from_value(call.parse::<Statement>()?.content)?,
                )
                .await?
            }
            OWN_RULINGS => self.reviews_session(fleet, call.parse()?).await?,
            UPDATE_SESSION | CLOSE_SESSION | ISSUE => Some(call.parse::<Named>()?.session),
            PRESENT => call.parameter("session").or_else(|| verifier::claimed_session(&call.body)),
            _ => call.parameter("session"),
        };
        let Some(session) = session else { return Ok(None) };
        let id = self.session_elsewhere(fleet, &session).await?;
        Ok(id.as_deref().and_then(node_of).map(Into::into))
    }

    async fn reviews_session(
        &self,
        fleet: &Fleet,
        Ruling { review_id, .. }: Ruling,
    ) -> Result<Option<String>> {
        let id = review_id.clone();
        if self.flows.jobs.call(move |engine| engine.has_review(&id)).await? {
            return Ok(None);
        }
        let found = fleet
            .listed::<ReviewView>()
            .await?
            .into_iter()
            .find(|review| review.item.id == review_id);
        Ok(found.map(|review| review.item.session.to_string()))
    }

    /// The id of the session, if it is another node's. A name means root's session on this node first,
    /// and a member's last.
    async fn session_elsewhere(&self, fleet: &Fleet, name: &str) -> Result<Option<String>> {
        if let Some(node) = node_of(name) {
            return Ok((node != fleet.node && fleet.has_node(node).await?).then(|| name.into()));
        }
        let (wanted, is_listed) = (name.to_owned(), fleet.own_names.borrow().contains(name));
        if is_listed
            || self.flows.jobs.call(move |engine| engine.has_roots_session(&wanted)).await?
        {
            return Ok(None);
        }
        let mut sessions = self.sessions_everywhere(fleet).await?;
        sessions.retain(|session| session.name == name);
        match &sessions[..] {
            [] => Ok(None),
            [only] => Ok(Some(only.id.to_string())),
            [one, other, ..] => bail!(
                "{} nodes have a session named {name:?}; give its id, such as {} or {}",
                sessions.len(),
                one.id,
                other.id
            ),
        }
    }

    /// This node's own are as they are now, and the others' as they were a moment ago.
    async fn sessions_everywhere(&self, fleet: &Fleet) -> Result<Vec<ListedSession>> {
        let mut sessions: Vec<ListedSession> = fleet.listed().await?;
        sessions.retain(|session| node_of(&session.id) != Some(&fleet.node));
        sessions.extend(self.flows.jobs.call(|engine| engine.listed_sessions()).await?);
        Ok(sessions)
    }
}

fn may_forward(call: &Call) -> bool {
    FORWARDED.contains(&&*call.path) && (call.path != SESSIONS || call.method == Method::GET)
}
