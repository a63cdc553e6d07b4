//! An MCP server for the agent inside a session.
//!
//! It holds no key and calls only the session's own API, which has no way to approve.

mod tools;

use anyhow::{Context as _, Result};
use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt as _,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
        ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
        ToolAnnotations,
    },
    service::RequestContext,
};

use self::tools::TOOLS;

const INSTRUCTIONS: &str = "You run in a pass-agent session: connections, file changes and some \
    programs need a pass. When something fails with a permission or connection error, call \
    explain_denials, then ask_for_pass with the grant that it names. A person may have to approve; \
    you cannot. If the lane is block, do not retry or work around it: tell the user.";

struct Server;

/// Returns when the client closes standard input.
pub fn serve() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let service = Server.serve(rmcp::transport::stdio()).await;
        service.context("no MCP client spoke on standard input; name this command in the agent's MCP settings")?.waiting().await?;
        Ok(())
    });
    // A call may still be waiting for a review that nobody will hear of.
    runtime.shutdown_background();
    served
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("pass-agent", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let describe = |tool: &tools::Tool| {
            let hints = ToolAnnotations::new().read_only(tool.is_read_only).destructive(false);
            Tool::new(tool.name, tool.description, rmcp::model::object((tool.schema)()))
                .annotate(hints.open_world(false))
        };
        Ok(ListToolsResult::with_all_items(TOOLS.iter().map(describe).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let tool = TOOLS.iter().find(|tool| tool.name == request.name).ok_or_else(|| {
            let names = TOOLS.map(|tool| tool.name).join(", ");
            ErrorData::invalid_params(format!("there is no such tool; there are {names}"), None)
        })?;
        let (call, arguments) = (tool.call, request.arguments.unwrap_or_default());
        let result =
            tokio::task::spawn_blocking(move || call(arguments, &|| context.ct.is_cancelled()));
        Ok(
            match result
                .await
                .map_err(|error| ErrorData::internal_error(error.to_string(), None))?
            {
                Ok(answer) => CallToolResult::structured(answer),
                Err(error) => CallToolResult::error(vec![ContentBlock::text(format!("{error:#}"))]),
            }
            .into(),
        )
    }
}
