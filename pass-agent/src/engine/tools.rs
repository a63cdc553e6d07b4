//! The tools that MCP servers have listed to a session.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use pass_common::{
    abi::Handle,
    reason::Reason,
    record::{Change, Record, SessionChange, Update},
};

use super::Engine;
use crate::protocol::Listing;

impl Engine {
    pub fn note_wrapped_tools(&mut self, name: &str, listing: Listing) -> Result<()> {
        self.note_tools(self.wrapped(name, &listing.adapter)?, listing)
    }

    /// Records the schemas that an MCP server has listed, if they are news.
    pub fn note_tools(
        &mut self,
        handle: Handle,
        Listing { adapter, schemas }: Listing,
    ) -> Result<()> {
        self.require_quota(handle)?;
        let Some(session) = self.state.sessions.get(&handle) else { return Ok(()) };
        let latest = |tool: &str| {
            session
                .seen_schemas
                .get(&pass_common::state::Session::schema_key(&adapter, tool))
                .map(|[_, latest]| *latest)
        };
        let news = schemas.into_iter().filter(|(tool, digest)| latest(tool) != Some(*digest));
        let tool_schemas: BTreeMap<_, _> =
            news.map(|(tool, digest)| (tool, digest.to_string())).collect();
        if !tool_schemas.is_empty() {
            let update = Update { tool_schemas, listed_at: Some(adapter), ..Update::default() };
            session.check_room_for_tools(&update).map_err(anyhow::Error::msg)?;
            self.record(Record::Session(Box::new(SessionChange {
                session: session.id.clone(),
                handle,
                change: Change::Updated(update),
            })));
        }
        Ok(())
    }

    /// A session's own word must not count for an adapter whose bytes the gateway reads.
    pub(super) fn wrapped(&self, name: &str, adapter: &str) -> Result<Handle> {
        let (handle, session) = self.open_session_named(name)?;
        ensure!(
            !self.config.adapters.iter().any(|declared| declared.name == adapter),
            "the adapter {adapter:?} is declared with a URL; give the wrapped server another name"
        );
        Reason::AdapterNotAllowed.when(!session.adapters.contains(adapter) && session.observer.is_none(), || {
            format!("the session has no pass for the adapter {adapter:?}; allow it with --adapter, or with a rule {{ adapter = … }}")
        })?;
        Ok(handle)
    }
}
