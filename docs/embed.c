/* Streams one chat reply from a model that is split over this program's ranks:
 *
 *   mpicc embed.c $(pkg-config --cflags --libs yoke) -o embed
 *   mpirun -np 2 ./embed HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
 */
#include <stdio.h>
#include <yoke.h>

static void check(yoke_status status) {
  if (status == YOKE_OK) return;
  fprintf(stderr, "embed: %s\n", yoke_last_error());
  MPI_Abort(MPI_COMM_WORLD, status);
}

static void answer(yoke_engine* engine, const char* question) {
  const yoke_message message = {"user", question};
  yoke_request request;
  yoke_request_init(&request);
  request.messages = &message;
  request.message_count = 1;
  request.temperature = 0;
  request.max_tokens = 32;
  check(yoke_submit(engine, &request, NULL));

  yoke_event event;
  do {
    check(yoke_stream(engine, -1, &event));
    fputs(event.text, stdout);
    fflush(stdout);
  } while (event.finish == YOKE_UNFINISHED);
  putchar('\n');
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fputs("usage: embed MODEL QUESTION\n", stderr);
    return 2;
  }
  int threading = 0;
  int rank = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threading);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);

  yoke_options options;
  yoke_options_init(&options);
  options.model = argv[1];
  yoke_engine* engine = NULL;
  check(yoke_create(MPI_COMM_WORLD, &options, &engine));
  if (rank == 0) answer(engine, argv[2]);
  check(yoke_destroy(engine));

  MPI_Finalize();
  return 0;
}
