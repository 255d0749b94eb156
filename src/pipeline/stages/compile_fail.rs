//! Stages that the compiler must refuse. Each has a twin that differs in one word and compiles, so
//! that it cannot be failing for another reason.

/// A handler.
///
/// ```compile_fail,E0277
/// # use loopgroup::{codec::*, net::TcpChannel, pipeline::*};
/// # struct Numbers;
/// # impl Handler<String, String> for Numbers {
/// #     type Out = u32;
/// #     async fn on_message(&mut self, _: String, _: &Context<String>, _: &mut impl Next<u32>) -> std::io::Result<()> { Ok(()) }
/// # }
/// # fn serve(channel: TcpChannel) {
/// Pipeline::new(channel).codec(BytesCodec::new()).handler(Numbers);
/// # }
/// ```
///
/// ```
/// # use loopgroup::{codec::*, net::TcpChannel, pipeline::*};
/// # struct Numbers;
/// # impl Handler<String, String> for Numbers {
/// #     type Out = u32;
/// #     async fn on_message(&mut self, _: String, _: &Context<String>, _: &mut impl Next<u32>) -> std::io::Result<()> { Ok(()) }
/// # }
/// # fn serve(channel: TcpChannel) {
/// Pipeline::new(channel).codec(LinesCodec::new(80)).handler(Numbers);
/// # }
/// ```
struct Handler;

/// An outbound stage.
///
/// ```compile_fail,E0277
/// # use loopgroup::{codec::*, net::TcpChannel, pipeline::*};
/// # struct Numbers;
/// # impl Outbound<String> for Numbers {
/// #     type In = u32;
/// #     fn on_write(&mut self, _: u32, _: &mut Emitter<'_, String>) -> std::io::Result<()> { Ok(()) }
/// # }
/// # fn serve(channel: TcpChannel) {
/// Pipeline::new(channel).codec(BytesCodec::new()).outbound(Numbers);
/// # }
/// ```
///
/// ```
/// # use loopgroup::{codec::*, net::TcpChannel, pipeline::*};
/// # struct Numbers;
/// # impl Outbound<String> for Numbers {
/// #     type In = u32;
/// #     fn on_write(&mut self, _: u32, _: &mut Emitter<'_, String>) -> std::io::Result<()> { Ok(()) }
/// # }
/// # fn serve(channel: TcpChannel) {
/// Pipeline::new(channel).codec(LinesCodec::new(80)).outbound(Numbers);
/// # }
/// ```
struct Outbound;

/// A write.
///
/// ```compile_fail,E0277
/// # use loopgroup::{codec::*, net::TcpChannel, pipeline::*};
/// # fn serve(channel: TcpChannel) {
/// Pipeline::new(channel).codec(LinesCodec::new(80)).run(async |_, ctx| ctx.write(7_u32).await);
/// # }
/// ```
///
/// ```
/// # use loopgroup::{codec::*, net::TcpChannel, pipeline::*};
/// # fn serve(channel: TcpChannel) {
/// Pipeline::new(channel).codec(LinesCodec::new(80)).run(async |_, ctx| ctx.write("7").await);
/// # }
/// ```
struct Write;

/// The final closure.
///
/// ```compile_fail,E0631
/// # use loopgroup::{codec::*, net::TcpChannel, pipeline::*};
/// # fn serve(channel: TcpChannel) {
/// Pipeline::new(channel).codec(LinesCodec::new(80)).run(async |_: u32, _| Ok(()));
/// # }
/// ```
///
/// ```
/// # use loopgroup::{codec::*, net::TcpChannel, pipeline::*};
/// # fn serve(channel: TcpChannel) {
/// Pipeline::new(channel).codec(LinesCodec::new(80)).run(async |_: String, _| Ok(()));
/// # }
/// ```
struct Closure;
