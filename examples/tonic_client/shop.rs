//! A small gRPC service, and a server for it that fails as it is told to.
//!
//! ```proto
//! package shop;
//! service Stock {
//!   rpc Reserve(Item) returns (Level);
//!   rpc Watch(Item) returns (stream Level);
//! }
//! ```
//!
//! `shop.Stock.rs` is tonic-build's output. To make it again, run this with tonic-build 0.14:
//!
//! ```ignore
//! use tonic_build::manual::{Builder, Method, Service};
//!
//! let method = |name, route| Method::builder().name(name).route_name(route)
//!     .input_type("super::Item").output_type("super::Level")
//!     .codec_path("tonic_prost::ProstCodec");
//! let stock = Service::builder().package("shop").name("Stock")
//!     .method(method("reserve", "Reserve").build())
//!     .method(method("watch", "Watch").server_streaming().build());
//! Builder::new().build_transport(false).out_dir("examples/tonic_client").compile(&[stock.build()]);
//! ```

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::time::{Instant, sleep};
use tonic::{
    Request, Response, Status,
    transport::{Channel, Endpoint, Server, server::TcpIncoming},
};

pub(crate) use proto::{Item, stock_client::StockClient};
use proto::{
    Level,
    stock_server::{Stock, StockServer},
};

#[allow(unreachable_pub, reason = "tonic-build makes everything `pub`")]
mod proto {
    #[derive(Clone, prost::Message)]
    pub struct Item {
        #[prost(string, tag = "1")]
        pub name: String,
    }

    #[derive(Clone, prost::Message)]
    pub struct Level {
        #[prost(uint32, tag = "1")]
        pub count: u32,
    }

    include!("shop.Stock.rs");
}

/// A server that answers its first calls with `failures`, and the rest after `delay`.
#[derive(Default)]
pub(crate) struct Shop {
    pub(crate) failures: Vec<Status>,
    pub(crate) delay: Duration,
    pub(crate) calls: Mutex<Vec<(Instant, Request<Item>)>>,
}

impl Shop {
    /// Starts the server on a free port, and gives a channel to it that has not yet connected.
    pub(crate) fn serve(self) -> io::Result<(Arc<Self>, Channel)> {
        let shop = Arc::new(self);
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?;
        let endpoint = Endpoint::from_shared(format!("http://{}", incoming.local_addr()?));
        let service = StockServer::from_arc(shop.clone());
        tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
        Ok((shop, endpoint.map_err(io::Error::other)?.connect_lazy()))
    }

    async fn admit(&self, request: Request<Item>) -> Result<(), Status> {
        let earlier = {
            let mut calls = self.calls.lock().unwrap();
            calls.push((Instant::now(), request));
            calls.len() - 1
        };
        if let Some(failure) = self.failures.get(earlier) {
            return Err(failure.clone());
        }
        sleep(self.delay).await;
        Ok(())
    }
}

#[tonic::async_trait]
impl Stock for Shop {
    async fn reserve(&self, request: Request<Item>) -> Result<Response<Level>, Status> {
        self.admit(request).await?;
        Ok(Response::new(Level { count: 2 }))
    }

    type WatchStream = BoxStream<'static, Result<Level, Status>>;

    /// Sends the level, which then never changes.
    async fn watch(&self, request: Request<Item>) -> Result<Response<Self::WatchStream>, Status> {
        self.admit(request).await?;
        let levels = stream::iter([Ok(Level { count: 3 })]).chain(stream::pending());
        Ok(Response::new(levels.boxed()))
    }
}
