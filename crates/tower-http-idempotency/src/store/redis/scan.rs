//! Walks through the keys of one server, or of every primary of a cluster.

use std::any::Any;
use std::collections::HashMap;

use redis::aio::ConnectionLike;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{RoutingInfo, SingleNodeRoutingInfo};
use redis::{ErrorKind, FromRedisValue, RedisResult, Value};

const PAGE: usize = 500;

pub(super) struct Scan<C> {
    connection: C,
    pattern: String,
    /// The servers that are left, each with its cursor. A lone server needs no route.
    cursors: Vec<(Option<RoutingInfo>, u64)>,
}

impl<C: ConnectionLike + 'static> Scan<C> {
    pub(super) async fn starting_with(mut connection: C, prefix: &str) -> RedisResult<Self> {
        let escaped = prefix.chars().flat_map(|character| ['\\', character]);
        let pattern = escaped.chain(['*']).collect();
        let cursors = match as_cluster(&mut connection) {
            None => vec![(None, 0)],
            Some(cluster) => {
                // The reply is a map, from the address of each primary.
                let nodes: HashMap<String, Value> = redis::cmd("INFO")
                    .arg("cluster")
                    .query_async(cluster)
                    .await?;
                let start = |address: &String| Ok((Some(route_to(address)?), 0));
                nodes.keys().map(start).collect::<RedisResult<_>>()?
            }
        };
        Ok(Self {
            connection,
            pattern,
            cursors,
        })
    }

    /// A key may come twice.
    pub(super) async fn next_page(&mut self) -> RedisResult<Option<Vec<Vec<u8>>>> {
        let Some((route, cursor)) = self.cursors.pop() else {
            return Ok(None);
        };
        let mut scan = redis::cmd("SCAN");
        scan.arg((cursor, "MATCH", &self.pattern, "COUNT", PAGE));
        let reply = match (as_cluster(&mut self.connection), route.clone()) {
            (Some(cluster), Some(route)) => cluster.route_command(scan, route).await?,
            _ => scan.query_async(&mut self.connection).await?,
        };
        let (cursor, keys) = FromRedisValue::from_redis_value(reply.extract_error()?)?;
        if cursor != 0 {
            self.cursors.push((route, cursor));
        }
        Ok(Some(keys))
    }
}

/// `ConnectionLike` cannot address one node, which SCAN needs.
fn as_cluster(connection: &mut impl Any) -> Option<&mut ClusterConnection> {
    (connection as &mut dyn Any).downcast_mut()
}

fn route_to(address: &str) -> RedisResult<RoutingInfo> {
    let parts = address.rsplit_once(':');
    let node = parts.and_then(|(host, port)| {
        let (host, port) = (host.to_owned(), port.parse().ok()?);
        Some(SingleNodeRoutingInfo::ByAddress { host, port })
    });
    let node = node.ok_or((ErrorKind::Client, "a cluster node has no host and port"))?;
    Ok(RoutingInfo::SingleNode(node))
}
