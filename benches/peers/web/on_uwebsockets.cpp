// The uWebSockets contestant, for the jobs `websocket` and `room`. As the others do, it serves on a
// second thread, and exits when its input closes.

#include <cstdlib>
#include <iostream>
#include <string>
#include <thread>

#include "App.h"

struct Nothing {};

static void serve(bool is_room) {
    uWS::App app;
    uWS::App::WebSocketBehavior<Nothing> behavior;
    behavior.maxPayloadLength = behavior.maxBackpressure = 16 << 20;
    behavior.open = [is_room](auto *socket) {
        if (is_room) socket->subscribe("room");
    };
    behavior.message = [is_room, &app](auto *socket, std::string_view message, uWS::OpCode kind) {
        if (is_room && !message.empty()) {
            app.publish("room", message, kind);
        } else {
            socket->send(message, kind);
        }
    };
    app.ws<Nothing>("/*", std::move(behavior));
    app.listen("127.0.0.1", 0, [](us_listen_socket_t *listener) {
        if (!listener) std::exit(1);
        int port = us_socket_local_port(0, reinterpret_cast<us_socket_t *>(listener));
        std::cout << "listening on 127.0.0.1:" << port << std::endl;
    });
    app.run();
}

int main(int, char **arguments) {
    std::thread(serve, std::string(arguments[1]) == "job=room").detach();
    for (std::string line; std::getline(std::cin, line);) {}
    std::_Exit(0);
}
